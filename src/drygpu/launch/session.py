"""What exists once for a run, however it was started: a private folder, the arbiter and the cleanup."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

from drygpu.launch.arbiter.server import Arbiter
from drygpu.launch.cleanup import Cleanup
from drygpu.protocol import records
from drygpu.settings import Settings, SetupError

_LONGEST_PARENT = 60  # the folder holds Unix sockets, whose whole path must fit in about 100 bytes


class Session(contextlib.ExitStack):
    def __init__(self, shape: Settings) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            try:
                self.folder = _make_folder()
                stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
                Path(self.folder, records.NONE_LOST).touch()
                self.cleanup = Cleanup(self.folder)
                stack.callback(self.cleanup.dismiss)
                self.arbiter = stack.enter_context(Arbiter(self.folder))
            except OSError as error:
                raise SetupError(
                    f"cannot set up a temporary folder: {error}. Point TMPDIR at one with room."
                ) from error
            self.push(stack.pop_all())
        self.settings = dataclasses.replace(shape, folder=self.folder)
        records.start(self.settings)


def _make_folder() -> str:
    parent = os.path.realpath(tempfile.gettempdir())
    if len(os.fsencode(parent)) > _LONGEST_PARENT:
        parent = os.path.realpath("/tmp")
    return tempfile.mkdtemp(prefix="drygpu-", dir=parent)
