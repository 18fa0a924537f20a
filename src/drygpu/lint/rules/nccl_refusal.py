"""Tensors that gloo accepts and NCCL does not."""

from __future__ import annotations

from drygpu.idioms import TENSOR_COLLECTIVES
from drygpu.lint.flow.definitions import External
from drygpu.lint.flow.distributed import on_default_group
from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.placed import CPU, tensors_in
from drygpu.lint.questions import is_guarded_by, uses_nccl
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_REFUSED_DTYPES = ("int16", "uint16", "uint32")


class NcclRefusal(Rule):
    kind = "nccl-refusal"
    examples = (
        Faulty(
            """
            count = torch.tensor([3])  # <-
            dist.all_reduce(count)
            """,
            on_ranks=True,
        ),
        Faulty(
            """
            codes = torch.ones(3, device=device).short()  # <-
            dist.broadcast(codes, 0)
            """,
            on_ranks=True,
        ),
        Faulty("dist.all_reduce(torch.ones(3, 4, device=device).t())  # <-", on_ranks=True),
        Faulty("dist.all_reduce(torch.ones(1, device=device).int(), op=dist.ReduceOp.BOR)  # <-", on_ranks=True),
        Clean(
            """
            dist.all_reduce(torch.tensor([3]), group=dist.new_group(backend="gloo"))
            dist.all_reduce(torch.ones(3, 4, device=device).t().contiguous())
            """,
            on_ranks=True,
        ),
    )

    def on_collective(self, collective: Collective) -> None:
        call, name = collective.call, collective.name
        if not (call and name in TENSOR_COLLECTIVES and on_default_group(collective) and uses_nccl(self.it)):
            return
        if is_guarded_by(call.site, "backend|gloo|nccl"):
            return
        for tensor in tensors_in(*call.values):
            strided = tensor.marked("strided") if name in ("all_reduce", "broadcast", "reduce") else None
            if tensor.device == CPU and tensor.origin:
                self._refuse(tensor.origin.site, call, "is on the CPU", "Make it on the rank's GPU, with device=.")
            elif tensor.dtype in _REFUSED_DTYPES and tensor.typed_at:
                self._refuse(tensor.typed_at, call, f"is {tensor.dtype}", "Send it as int32, or view it as uint8.")
            elif strided:
                self._refuse(strided, call, "is not contiguous", "Add .contiguous().")
        for value in call.values:
            if isinstance(value, External) and value.name.endswith(("ReduceOp.BAND", "ReduceOp.BOR", "ReduceOp.BXOR")):
                self._refuse(call.site, call, "asks for a bitwise reduction", "Use MIN for and, and MAX for or.")

    def _refuse(self, cause: SourceNode, call: Call, what: str, fix: str) -> None:
        operation = call.name.rpartition(".")[2]
        self.report(cause, f"{cause.brief} {what}, which NCCL's {operation} refuses.", fix, crash=call.site)
