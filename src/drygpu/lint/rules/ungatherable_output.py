"""Replicas return something that DataParallel cannot put together, or that comes back in another shape."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.placed import CPU, Tensor, tensors_in
from drygpu.lint.flow.values import Unknown, Value, leaves
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class UngatherableOutput(Rule):
    kind = "ungatherable-output"
    calls = ("torch.nn.utils.rnn.pad_packed_sequence", ".backward", ".item")
    examples = (
        Faulty(
            """
            class WithLoss(nn.Linear):
                def forward(self, x, y):
                    return F.mse_loss(super().forward(x), y)

            loss = nn.DataParallel(WithLoss(4, 4).cuda())(torch.ones(4, 4), torch.ones(4, 4))
            loss.backward()  # <-
            """
        ),
        Faulty(
            """
            class Tagger(nn.GRU):
                def forward(self, x, lengths):
                    packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True)
                    return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0], batch_first=True)[0]  # <-

            nn.DataParallel(Tagger(4, 4).cuda())(torch.ones(2, 3, 4), torch.tensor([3, 1]))
            """
        ),
        Clean(
            """
            class WithLoss(nn.Linear):
                def forward(self, x, y):
                    return F.mse_loss(super().forward(x), y)

            nn.DataParallel(WithLoss(4, 4).cuda())(torch.ones(4, 4), torch.ones(4, 4)).mean().backward()
            """
        ),
    )

    def start(self) -> None:
        self._numbers: dict[Value, SourceNode] = {}

    def on_call(self, call: Call) -> None:
        if call.name == ".item":
            if self.it.replicating and isinstance(call.receiver, Tensor):
                self._numbers[call.result] = call.site
        elif call.name != ".backward":
            if self.it.replicating and call.get(3, "total_length") is None:
                for padded in tensors_in(call.result)[:1]:
                    padded.mark = ("ragged", call.site)
        elif isinstance(call.receiver, Tensor) and call.receiver.marked("gathered") and not call.values:
            self.report(
                call.site,
                "DataParallel returns one loss for each GPU, and backward() needs a single number.",
                "Take .mean() of the loss first.",
                crash=call.site,
                related={"the losses are gathered here": call.receiver.marked("gathered")},
            )

    def on_gather(self, result: Value, site: SourceNode) -> None:
        for number in filter(None, (self._numbers.get(leaf) for leaf in leaves(result) if isinstance(leaf, Unknown))):
            message = f"{number.brief} is a Python number, which DataParallel cannot gather from its replicas."
            self.report(number, message, "Return the tensor, and take .mean().item() outside.", crash=site)
        for tensor in tensors_in(result):
            if padding := tensor.marked("ragged"):
                self.report(
                    padding,
                    "Each replica pads to its own longest sequence, so DataParallel cannot join their outputs.",
                    "Pass total_length, the length of the padded input.",
                    crash=site,
                )
            elif tensor.device == CPU and (placed := tensor.placed_at):
                message = f"{placed.brief} leaves an output on the CPU, and DataParallel gathers only from GPUs."
                self.report(placed, message, "Return it on the input's device.", crash=site)
