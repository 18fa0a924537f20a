"""A non-blocking copy to the CPU returns before the data has arrived."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.placed import CPU, tensors_in
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_READS = (".numpy", ".tolist", ".item", "numpy.*", "print", "float", "torch.save")


class UnsynchronizedCopy(Rule):
    kind = "unsynchronized-copy"
    severity = "warning"
    calls = (*_READS, ".synchronize", ".cpu", "torch.cuda.synchronize", "torch.accelerator.synchronize")
    examples = (
        Faulty(
            """
            result = torch.ones(4).cuda().to("cpu", non_blocking=True)  # <-
            print(result.numpy())
            """
        ),
        Clean(
            """
            result = torch.ones(4).cuda().to("cpu", non_blocking=True)
            torch.cuda.current_stream().synchronize()
            print(result.numpy())
            """
        ),
    )

    def start(self) -> None:
        self._in_flight: set[SourceNode] = set()

    def on_copy_started(self, site: SourceNode) -> None:
        self._in_flight.add(site)

    def on_call(self, call: Call) -> None:
        if not self._in_flight:
            return
        tensors = tensors_in(call.receiver, *call.args)
        if call.name.endswith("synchronize") or any(tensor.device != CPU for tensor in tensors):
            self._in_flight.clear()  # reading from the GPU waits for it too
        for copy in self._in_flight.intersection(tensor.marked("in flight") for tensor in tensors):
            if call.name != ".cpu":
                self.report(
                    copy,
                    f"{copy.brief} may still be under way when its result is read, which then gives stale numbers.",
                    "Drop non_blocking=True, or call torch.cuda.synchronize() before reading.",
                    related={"it is read here": call.site},
                )
