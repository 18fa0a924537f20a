"""DataParallel needs the module on the first of its `device_ids`."""

from __future__ import annotations

from drygpu.lint.flow.events import Forward
from drygpu.lint.flow.modules import DP, relocate
from drygpu.lint.rule import Clean, Faulty, Rule


class WrongFirstDevice(Rule):
    kind = "wrong-first-device"
    examples = (
        Faulty(
            """
            model = nn.DataParallel(nn.Linear(4, 2).cuda(), device_ids=[1, 0])  # <-
            model(torch.ones(4, 4))
            """
        ),
        Clean('nn.DataParallel(nn.Linear(4, 2), device_ids=[1, 0]).to("cuda:1")(torch.ones(4, 4))'),
    )

    def on_forward(self, event: Forward) -> None:
        wrapper = event.module
        if wrapper.type != DP or wrapper.inner is None:
            return
        first, device = wrapper.first_device, wrapper.inner.device
        if first and device and device.is_gpu and device.differs_from(first):
            self.report(
                wrapper.site,
                f"DataParallel's first device is {first}, but the module is on {device}.",
                f"Put {device} first in device_ids, or move the module to {first}.",
                crash=event.call.site,
                related={"the module is moved here": wrapper.inner.noted("moved")},
            )
            relocate(self.it, wrapper, None, None)  # the device after the fix is not known, so forget it
