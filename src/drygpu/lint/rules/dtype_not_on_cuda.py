"""Matrix products of integers work on the CPU, but CUDA has no kernel for them."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.placed import tensors_in
from drygpu.lint.flow.tensors import INTEGERS
from drygpu.lint.rule import Clean, Faulty, Rule

_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "addmm")


class DtypeNotOnCuda(Rule):
    kind = "dtype-not-on-cuda"
    calls = tuple(f"{owner}.{name}" for name in _PRODUCTS for owner in ("torch", ""))
    examples = (
        Faulty(
            """
            marks = F.one_hot(torch.tensor([0, 1]).cuda())
            marks.T @ marks  # <-
            """
        ),
        Clean(
            """
            marks = F.one_hot(torch.tensor([0, 1]))
            marks.T @ marks, marks.cuda().float().T @ marks.cuda().float()
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        operands = tensors_in(call.receiver, *call.args)
        on_gpu = any(tensor.on_gpu for tensor in operands)
        if len(operands) > 1 and on_gpu and all(tensor.dtype in INTEGERS for tensor in operands):
            self.report(
                call.site,
                f"{call.site.brief} multiplies {operands[0].dtype} matrices, which only the CPU can do.",
                "Cast them with .float() or .double() first.",
                crash=call.site,
                related={"they become integers here": operands[0].typed_at},
            )
