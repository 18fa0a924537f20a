"""The per-user cache of compiled libraries: private, locked while it is written, and checked when it is read."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from drygpu.machine import bootstrap
from drygpu.settings import SetupError

VARIABLE = bootstrap.CACHE
_ADVICE = f"Set {VARIABLE} to a writable folder of your own."
_PRIVATE = f"Run `chmod go-w` on it if it is yours, or set {VARIABLE} to a folder of your own."


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(bootstrap.variable(VARIABLE) or Path(base, "drygpu")).absolute()


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _checksum_file(path: Path) -> Path:
    return path.with_name(path.name + ".sha256")


def is_whole(path: Path) -> bool:
    """Loading a damaged library would kill the process, so each has a checksum beside it."""
    try:
        return _checksum_file(path).read_bytes() == _digest(path).encode()
    except OSError:
        return False


def store(path: Path, make: Callable[[Path], object]) -> None:
    """Have `make` write a file, then put it in place whole."""
    part = path.with_name(path.name + ".part")
    try:
        make(part)
        part.chmod(0o755)
        _checksum_file(path).write_text(_digest(part))
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def fetch(name: str, make: Callable[[Path], None]) -> Path:
    """The cached file of this name. Of many processes that miss it at once, one makes it and the rest wait."""
    import fcntl  # absent on Windows, where this module is imported only to say so

    home = folder()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = home.stat()
        if status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:
            raise SetupError(f"other users can write to the cache {home}, so its code is not loaded. {_PRIVATE}")
        if not is_whole(home / name):
            with open(home / f"{name}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not is_whole(home / name):
                    store(home / name, make)
    except OSError as error:
        raise SetupError(f"cannot write to the cache {home}: {error.strerror}. {_ADVICE}") from error
    return home / name
