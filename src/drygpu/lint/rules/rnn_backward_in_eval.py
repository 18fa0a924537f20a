"""cuDNN keeps what an RNN's backward needs only in training mode."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import RECURRENT
from drygpu.lint.flow.placed import tensors_in
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class RnnBackwardInEval(Rule):
    kind = "rnn-backward-in-eval"
    calls = (".backward", "torch.autograd.grad")
    examples = (
        Faulty(
            """
            rnn = nn.LSTM(4, 4).cuda()
            for epoch in range(2):
                rnn(torch.ones(3, 1, 4).cuda())[0].sum().backward()
                rnn.eval()  # <-
            """
        ),
        Clean(
            """
            rnn = nn.LSTM(4, 4).cuda()
            for epoch in range(2):
                rnn.train()
                rnn(torch.ones(3, 1, 4).cuda())[0].sum().backward()
                rnn.eval()
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        for loss in tensors_in(call.receiver, *call.args[:1]):
            for step in loss.graph:
                is_rnn_on_gpu = step.module.type in RECURRENT and step.module.on_gpu
                if step.eval_site and is_rnn_on_gpu and not _may_avoid_cudnn(call.site):
                    self.report(
                        step.eval_site,
                        f"{step.eval_site.brief} is still in force when the {step.module.name} runs for a backward "
                        "pass, which cuDNN allows only in training mode.",
                        "Call .train() again before the next training step.",
                        crash=call.site,
                        related={"the RNN runs here": step.site},
                    )


def _may_avoid_cudnn(site: SourceNode) -> bool:
    return site.source.mentions(r"cudnn\.(enabled|flags)|isinstance\(.*(RNN|LSTM|GRU)")
