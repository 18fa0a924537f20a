"""An optimizer's state follows the parameters when it is loaded, and does not follow them when they move later."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.objects import Optimizer
from drygpu.lint.flow.placed import CPU
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class OptimizerBeforeMove(Rule):
    kind = "optimizer-before-move"
    calls = (".load_state_dict", ".step")
    examples = (
        Faulty(
            """
            def resume(saved):
                model = nn.Linear(4, 2)
                optimizer = torch.optim.Adam(model.parameters())
                optimizer.load_state_dict(saved)  # <-
                return model.cuda(), optimizer
            """
        ),
        Clean(
            """
            def resume(saved):
                model = nn.Linear(4, 2)
                optimizer = torch.optim.Adam(model.parameters())
                model.cuda()
                optimizer.load_state_dict(saved)
            """
        ),
    )

    def start(self) -> None:
        self._loaded: dict[Optimizer, SourceNode] = {}

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Adagrad makes its state at once, where the others wait for their first step."""
        on_cpu = {module.device for module in optimizer.modules} == {CPU}
        if optimizer.call.name == "torch.optim.Adagrad" and on_cpu:
            self._loaded[optimizer] = optimizer.site

    def on_call(self, call: Call) -> None:
        optimizer = call.receiver
        if call.name == ".load_state_dict" and isinstance(optimizer, Optimizer):
            self._loaded.pop(optimizer, None)
            if {module.device for module in optimizer.modules} == {CPU}:
                self._loaded[optimizer] = call.site
        elif isinstance(optimizer, Optimizer) and optimizer in self._loaded:
            self._judge(optimizer, call.site)

    def on_finish(self) -> None:
        for optimizer in self._loaded:
            self._judge(optimizer, None)

    def _judge(self, optimizer: Optimizer, crash: SourceNode | None) -> None:
        site = self._loaded[optimizer]
        moved = [module for module in optimizer.modules if module.on_gpu]
        moves_state = site.source.mentions(r"\.state\b(?!_)|\bplace\(") or "escaped" in optimizer.state
        if moved and not moves_state:
            self.report(
                site,
                "The optimizer's state is set while the model is on the CPU, and stays there when the model moves.",
                "Move the model first, then make the optimizer and load its state.",
                crash=crash,
                related={"the model is moved here": moved[0].noted("moved")},
            )
