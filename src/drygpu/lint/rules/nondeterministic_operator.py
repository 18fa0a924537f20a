"""Deterministic mode refuses operators whose CUDA backward adds up in no fixed order."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Forward
from drygpu.lint.flow.placed import Tensor
from drygpu.lint.flow.values import TRUE, UNKNOWN, Value, constant, leaves
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_POOLS = ("adaptive_avg_pool2d", "adaptive_avg_pool3d")


class NondeterministicOperator(Rule):
    kind = "nondeterministic-operator"
    calls = (".backward", *(f"torch.nn.functional.{name}" for name in (*_POOLS, "grid_sample")))
    examples = (
        Faulty(
            """
            torch.use_deterministic_algorithms(True)
            model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(3)).cuda()  # <-
            model(torch.ones(1, 1, 8, 8).cuda()).sum().backward()
            """
        ),
        Clean(
            """
            torch.use_deterministic_algorithms(True)
            model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d((1, 1))).cuda()
            model(torch.ones(1, 1, 8, 8).cuda()).sum().backward()
            """
        ),
    )

    def start(self) -> None:
        self._recorded: list[SourceNode] = []

    def on_forward(self, event: Forward) -> None:
        if event.module.type in ("torch.nn.AdaptiveAvgPool2d", "torch.nn.AdaptiveAvgPool3d"):
            made = event.module.made
            if made and _is_more_than_one(made.get(0, "output_size")):
                self._record(event.call, event.module.site)

    def on_call(self, call: Call) -> None:
        if call.name.endswith("grid_sample") or (
            call.name.endswith(_POOLS) and _is_more_than_one(call.get(1, "output_size"))
        ):
            self._record(call, call.site)
        mode = self.it.world.use_deterministic_algorithms
        strict = isinstance(mode, Call) and constant(mode.get(0, "mode")) is True and "warn_only" not in mode.kwargs
        while self._recorded and call.name == ".backward" and strict:
            site = self._recorded.pop()
            self.report(
                site,
                f"The backward of {site.brief} has no deterministic CUDA kernel, so deterministic mode refuses it.",
                "Use another operator, such as a pooling of fixed size, or pass warn_only=True.",
                crash=call.site,
                related={"deterministic mode is switched on here": mode.site},  # type: ignore[union-attr]
            )

    def _record(self, call: Call, site: SourceNode) -> None:
        given = call.get(0)
        needs_grad = isinstance(given, Tensor) and given.on_gpu and (given.marked("leaf") or given.comes_from("layer"))
        if needs_grad and self.it.world.grad is TRUE:
            self._recorded.append(site)


def _is_more_than_one(size: Value | None) -> bool:
    return any(type(constant(side)) is int and constant(side) > 1 for side in leaves(size or UNKNOWN))
