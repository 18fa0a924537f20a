"""A random generator and the tensor that it fills are on different kinds of device."""

from __future__ import annotations

from drygpu.lint.flow.devices import default_device
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.library import LOADER
from drygpu.lint.flow.objects import Generator
from drygpu.lint.flow.placed import CPU, Object, Tensor
from drygpu.lint.flow.values import constant, is_none
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_DRAWS = [f"torch.{name}" for name in "rand randn randint randperm normal bernoulli multinomial".split()]
_DRAWS += ".normal_ .uniform_ .bernoulli_ .bernoulli .multinomial".split()


class GeneratorDevice(Rule):
    kind = "generator-device"
    calls = (*_DRAWS, LOADER, "torch.utils.data.random_split")
    examples = (
        Faulty('torch.randn(3, device="cuda", generator=torch.Generator().manual_seed(0))  # <-'),
        Faulty(
            """
            torch.set_default_device("cuda")
            DataLoader(TensorDataset(torch.ones(8, 4)), shuffle=True)  # <-
            """
        ),
        Clean(
            """
            torch.randn(3, generator=torch.Generator()).cuda()
            torch.set_default_device("cuda")
            DataLoader(TensorDataset(torch.ones(8, 4)), shuffle=True, generator=torch.Generator("cuda"))
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        generator = call.get(None, "generator")
        if call.name.startswith("torch.utils.data."):
            shuffles = call.name != LOADER or constant(call.get(2, "shuffle")) is True
            device = default_device(self.it) if shuffles else None
            source = CPU if is_none(generator) and len(call.args) < 3 else None
        else:
            device, source = call.result.device if isinstance(call.result, Tensor) else None, None
        if isinstance(generator, Generator):
            source = generator.device
        if device and source and device.is_gpu != source.is_gpu and not (device.is_borrowed or source.is_borrowed):
            setter = self.it.world.default_device_set
            self.report(
                call.site,
                f"{call.site.brief} draws numbers on {device} with a generator on {source}.",
                "Pass a generator on the same kind of device: torch.Generator(device=...).",
                crash=call.site if call.name != LOADER else None,
                related={
                    "the generator is made here": generator.site if isinstance(generator, Object) else None,
                    "the default device is set here": setter if isinstance(setter, SourceNode) else None,
                },
            )
