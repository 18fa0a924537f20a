"""CUDA_VISIBLE_DEVICES renumbers the GPUs from 0, so their old numbers no longer exist."""

from __future__ import annotations

from drygpu.lint.flow.events import Placement
from drygpu.lint.flow.interpreter import VisibleDevices
from drygpu.lint.flow.placed import Device
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class InvalidOrdinal(Rule):
    kind = "invalid-ordinal"
    examples = (
        Faulty(
            """
            os.environ["CUDA_VISIBLE_DEVICES"] = "1"
            torch.ones(3).to("cuda:1")  # <-
            """
        ),
        Clean(
            """
            os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
            torch.ones(3).to("cuda:1")
            """
        ),
    )

    def on_placement(self, placement: Placement) -> None:
        self.on_set_device(placement.device, placement.site)

    def on_set_device(self, device: Device, site: SourceNode) -> None:
        visible = self.it.world.visible_devices
        if isinstance(visible, VisibleDevices) and visible.numbers is not None and isinstance(device.index, int):
            count = len(visible.numbers.split(","))
            if device.index >= count:
                self.report(
                    site,
                    f"{device} does not exist: CUDA_VISIBLE_DEVICES={visible.numbers} leaves {count}, numbered from 0.",
                    f"Use a number below {count}.",
                    crash=site,
                    related={"the GPUs are narrowed here": visible.site},
                    group=visible.site,
                )
