"""CUDA's IPC, beneath torch.multiprocessing: a storage that is sent moves into a file that both processes map."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
import weakref
from multiprocessing import reduction
from typing import Any

import torch
from torch import UntypedStorage

from drygpu.machine import compat, core, patch
from drygpu.settings import Settings

_folder: str | None = None


def _remove(path: str | bytes, owner: int | None = None) -> None:
    if owner in (None, os.getpid()):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _move_to_file(storage: UntypedStorage) -> str:
    """The file that holds this storage. A storage that was resized since it was last sent has left its old one."""
    path, address = getattr(storage, "_drygpu_file", ("", None))
    if address != storage.data_ptr():
        descriptor, path = tempfile.mkstemp(prefix="drygpu-", suffix=".memory", dir=_folder)
        os.close(descriptor)
        host = UntypedStorage.from_file(path, True, storage.nbytes()).copy_(storage)
        core.native.resize(storage._cdata, 0)  # free the old block first, or the GPU would need room for both
        core.native.back_with(storage._cdata, host._cdata)
        storage._drygpu_file = path, storage.data_ptr()
        weakref.finalize(storage, _remove, path, os.getpid())
    return path


def _share(storage: UntypedStorage) -> tuple[Any, ...]:
    if not storage.is_cuda:
        raise RuntimeError("_share_cuda_: only available on CUDA")
    if getattr(storage, "_drygpu_received", False):
        raise RuntimeError(
            "Attempted to send CUDA tensor received from another process; this is not currently supported. "
            "Consider cloning before sending."
        )
    if not storage.nbytes():
        return storage.device.index, None, 0, 0, None, 0, None, False
    path = _move_to_file(storage)
    # A hard link keeps the file until the receiver has opened it, as CUDA's reference counter keeps the memory.
    claim = f"{path}.{uuid.uuid4().hex}"
    os.link(path, claim)
    return storage.device.index, os.fsencode(path), storage.nbytes(), 0, os.fsencode(claim), 0, None, False


def _receive(device: int, handle: bytes, size: int, offset: int, claim: bytes, *rest: Any) -> UntypedStorage:
    path = next(filter(os.path.exists, (claim, handle)), None)
    if path is None:
        raise compat.cuda_error("invalid resource handle")
    host = UntypedStorage.from_file(os.fsdecode(path), True, size)
    _remove(claim)
    storage = UntypedStorage(0, device=torch.device("cuda", device))
    core.native.back_with(storage._cdata, host._cdata)
    storage._drygpu_received = True
    return storage


def _reduce_event(event: torch.cuda.Event) -> tuple[Any, ...]:
    return torch.multiprocessing.reductions.rebuild_event, (event.device, event.ipc_handle())


def install(settings: Settings) -> None:
    global _folder
    _folder = settings.folder
    patch.replace(
        UntypedStorage,
        _share_cuda_=_share,
        _new_shared_cuda=staticmethod(_receive),
        _release_ipc_counter_cuda=staticmethod(lambda claim, offset: _remove(claim)),
    )
    reduction.register(torch.cuda.Event, _reduce_event)
