"""Finds or compiles the native libraries for this interpreter and its torch, without importing torch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from drygpu.machine import bootstrap, compat
from drygpu.machine.start import cache
from drygpu.settings import SetupError

SOURCES = Path(__file__).parent.with_name("csrc")
PREBUILT = Path(__file__).parent.with_name("prebuilt")
_FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_MACOS = sys.platform == "darwin"


@dataclass(frozen=True)
class Library:
    source: str
    valid_for: str  # a library is loaded only where this, the platform and the source are the same
    flags: tuple[str, ...]
    progress: str | None = None

    @functools.cached_property
    def name(self) -> str:
        key = hashlib.sha256(f"{self.valid_for} {sys.platform} {platform.machine()} {_user_flags()}".encode())
        if self.source == "core":
            sources = [path for path in SOURCES.iterdir() if not path.name.startswith(("ending", "keeper"))]
        else:
            sources = [*SOURCES.glob(f"{self.source}*"), SOURCES / "site.h"]
        for path in sorted(sources):
            key.update(path.read_bytes())
        return f"{self.source}-{key.hexdigest()[:16]}.so"

    def locate(self) -> Path:
        """The wheel's copy if there is one, else the cache's, compiled if need be."""
        return PREBUILT / self.name if cache.is_whole(PREBUILT / self.name) else cache.fetch(self.name, self.compile)

    def compile(self, output: Path) -> None:
        compiler = _compiler()
        if compiler is None:
            raise SetupError(
                "no C++ compiler was found, and drygpu needs one once, to build its core for this torch. Install g++ "
                "(apt install g++, dnf install gcc-c++, xcode-select --install), or set CXX to a compiler."
            )
        if self.progress:
            print(f"drygpu: {self.progress}", file=sys.stderr, flush=True)
        source = str(SOURCES / f"{self.source}.cpp")
        command = [*compiler, *_FLAGS, source, *self.flags, *_user_flags(), "-o", str(output)]
        variables = {"PATH": os.defpath, **os.environ}  # without a PATH, g++ does not find its own parts
        done = subprocess.run(command, env=variables, input="", capture_output=True, text=True, errors="replace")
        if done.returncode:
            log = output.with_name(f"{self.source}.log")
            log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}", encoding="utf-8")
            first_error = re.search(r"error: .*", done.stderr)
            raise SetupError(
                f"the core cannot be built for {self.valid_for.split(' @')[0]} with {compiler[0]} "
                f"({first_error[0][:200] if first_error else f'exit status {done.returncode}'}). drygpu supports "
                f"{compat.supported()} and needs a C++20 compiler, such as g++ 11. The whole output is in {log}."
            )


def _user_flags() -> list[str]:
    return shlex.split(bootstrap.variable(bootstrap.FLAGS))


def _compiler() -> list[str] | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


@functools.cache
def core() -> Library:
    torch = compat.find_torch()
    flags = ("-isystem", f"{torch.folder}/include", f"-L{torch.folder}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python")
    progress = f"building the core for torch {torch.version}; this happens once and takes about a minute"
    return Library("core", f"torch {torch.version} @{torch.commit}{torch.abi_flags}", flags + torch.abi_flags, progress)


@functools.cache
def frames() -> Library:
    linking = ("-undefined", "dynamic_lookup") if _MACOS else ()
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    return Library("frames", python, ("-isystem", sysconfig.get_path("include"), *linking))


@functools.cache
def no_driver() -> Library:
    return Library("no_driver", "this machine", () if _MACOS else ("-Wl,-soname,libcuda.so.1",))


@functools.cache
def ending() -> Library:
    return Library("ending", "this machine", ())


@functools.cache
def keeper() -> Library:
    return Library("keeper", "this machine", ("-fno-exceptions", "-fno-threadsafe-statics", "-Wl,--as-needed", "-ldl"))


def prepare() -> None:
    """Make sure that the core is there, so that a failure shows before the program starts."""
    core().locate()
    no_driver().locate()
    ending().locate()


def prebuild(folder: str | Path) -> None:
    """Put this interpreter's libraries in a folder, for a wheel to carry."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    libraries = [core(), no_driver(), ending(), *([] if _MACOS else [keeper()])]
    with contextlib.suppress(SetupError):  # where it does not build, frames.py has a slower way
        frames().locate()
        libraries.append(frames())
    for library in libraries:
        cache.store(Path(folder, library.name), functools.partial(shutil.copyfile, library.locate()))


def describe() -> dict[str, str]:
    """The facts that `drygpu doctor` shows. Raises SetupError when there is no usable torch."""
    places = {"prebuilt": PREBUILT, "cached": cache.folder()}
    return {
        "torch": compat.find_torch().version,
        "compiler": shlex.join(_compiler() or ["none"]),
        "cache": str(cache.folder()),
        "core": next((state for state, home in places.items() if cache.is_whole(home / core().name)), "not built yet"),
    }
