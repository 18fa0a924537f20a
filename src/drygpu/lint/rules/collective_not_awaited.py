"""An asynchronous collective whose handle is thrown away, so that nothing can wait for its result."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.placed import Tensor, tensors_in
from drygpu.lint.flow.values import constant
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class CollectiveNotAwaited(Rule):
    kind = "collective-not-awaited"
    severity = "warning"
    calls = (".item", ".tolist", ".cpu", "print", "float", "torch.cuda.synchronize")
    examples = (
        Faulty(
            """
            loss = torch.ones(1, device=device)
            dist.all_reduce(loss, async_op=True)  # <-
            print(loss.item())
            """,
            on_ranks=True,
        ),
        Clean(
            """
            loss = torch.ones(1, device=device)
            work = dist.all_reduce(loss, async_op=True)
            work.wait()
            print(loss.item())
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._pending: dict[Tensor, SourceNode] = {}

    def on_collective(self, collective: Collective) -> None:
        call = collective.call
        is_async = call and constant(call.kwargs.get("async_op")) is True
        is_dropped = is_async and isinstance(collective.site.ancestors()[0], ast.Expr)
        if call and is_dropped and not call.site.source.mentions("_coalescing_manager"):
            self._pending.update(dict.fromkeys(tensors_in(*call.args[:1]), call.site))
        else:
            self._pending.clear()  # waiting for a later collective waits for the earlier ones

    def on_call(self, call: Call) -> None:
        if call.name == "torch.cuda.synchronize":
            self._pending.clear()
        for tensor in tensors_in(call.receiver, *call.args) if self._pending else ():
            if site := self._pending.get(tensor):
                self.report(
                    site,
                    f"Nothing waits for {site.brief}, so its tensor may be read before the result has arrived.",
                    "Keep the handle and call .wait() on it, or drop async_op=True.",
                    related={"it is read here": call.site},
                )
