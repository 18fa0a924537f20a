"""DataParallel splits every tensor argument on dimension 0, but an RNN's state has its batch on dimension 1."""

from __future__ import annotations

from drygpu.lint.flow.events import Forward
from drygpu.lint.flow.modules import RECURRENT
from drygpu.lint.flow.placed import Tensor, tensors_in
from drygpu.lint.flow.values import UNKNOWN
from drygpu.lint.rule import Clean, Faulty, Rule


class WrongSplit(Rule):
    kind = "wrong-split"
    examples = (
        Faulty(
            """
            rnn = nn.DataParallel(nn.GRU(4, 4, 2, batch_first=True).cuda())
            rnn(torch.ones(6, 3, 4), torch.zeros(2, 6, 4))  # <-
            """
        ),
        Faulty("nn.DataParallel(nn.GRU(4, 4).cuda())(torch.ones(10, 3, 4))  # <-"),
        Clean("nn.DataParallel(nn.GRU(4, 4, 2).cuda(), dim=1)(torch.ones(3, 6, 4), torch.zeros(2, 6, 4))"),
    )

    def on_forward(self, event: Forward) -> None:
        wrapper = self.it.replicating
        if not (wrapper and wrapper.made and event.module.type in RECURRENT) or wrapper.made.get(3, "dim") is not None:
            return
        made, sequence = event.module.made, event.call.get(0)
        is_time_first = not event.module.cls and made.get(4, "batch_first") is None
        if is_time_first and isinstance(sequence, Tensor) and sequence.marked("scattered"):
            self.report(
                wrapper.site,
                f"DataParallel splits the input on dimension 0, but the {event.module.name} takes that to be time.",
                "Use batch_first=True with the batch first, or pass dim=1 to DataParallel.",
                related={"the RNN is made here": event.module.site},
                severity="warning",
            )
        for state in () if event.module.cls else tensors_in(event.call.get(1, "hx") or UNKNOWN):
            if scattered := state.marked("scattered"):
                self.report(
                    scattered,
                    "DataParallel splits the RNN's state on dimension 0, which counts its layers and not the batch.",
                    "Pass the state with the batch first and transpose it in forward, or make it in forward.",
                    crash=event.call.site,
                )
