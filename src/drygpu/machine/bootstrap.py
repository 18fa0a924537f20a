"""Waits in every Python process of a run for `import torch`, and only then does any real work.

Reached from `site/sitecustomize.py` and from the installed `drygpu.pth`. Python swallows errors in both, so
whatever can fail happens inside the import. Like sitecustomize, this file stays valid in any Python 3.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SETTINGS = "DRYGPU_SETTINGS"  # settings.VARIABLE, which is too slow to import here
CACHE, FLAGS = "DRYGPU_CACHE", "DRYGPU_CXXFLAGS"  # by these every process finds the core that the launcher built
_TOO_OLD = sys.version_info < (3, 10)
_PYTEST_PLUGIN = "drygpu.testing.injected"
NEEDED_EARLY = ("apex", "flash_attn", "pynvml")  # programs import these before torch

# These two are kept, because the program may clear its environment.
_settings = ""
at_start = {}  # type: dict[str, str]
waiting = {}  # type: dict[str, list[Callable[[Any], None]]]


def activate() -> None:
    """Give this process the run's devices, now if torch is loaded and otherwise when it is. Idempotent."""
    global _settings
    if not os.environ.get(SETTINGS):
        return
    _settings = os.environ[SETTINGS]
    _watch_imports()
    if not _TOO_OLD:
        from drygpu.machine.start import children

        children.install(_settings)
        atexit.register(_review_error_before_torch)
    if "torch" in sys.modules:
        _stage("after_torch")


def variable(name: str) -> str:
    """The value in the environment, or else the one that `at_start` has kept."""
    return os.environ.get(name) or at_start.get(name, "")


def when_imported(name: str, callback: "Callable[[Any], None]") -> None:
    """Call `callback(module)` now if the module is loaded, else as soon as it is."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        waiting.setdefault(name, []).append(callback)
        _watch_imports()


def _watch_imports() -> None:
    """Install the finder. It replaces that of another copy of drygpu, which this environment may have loaded first."""
    if not any(type(finder) is _Finder for finder in sys.meta_path):
        sys.meta_path[:] = [_Finder(), *(finder for finder in sys.meta_path if type(finder).__module__ != __name__)]


def _stage(name: str) -> None:
    if _TOO_OLD:
        print("drygpu:", sys.executable, "is too old. Use Python 3.10 or newer.", file=sys.stderr, flush=True)
        os._exit(125)
    from drygpu.machine.start import startup

    getattr(startup, name)(_settings)


def _review_error_before_torch() -> None:
    error = getattr(sys, "last_value", None)  # where Python leaves an uncaught exception
    # Not after Ctrl-C: an import may call `eval`, which makes Python forget to die of the signal.
    if isinstance(error, Exception) and "torch" not in sys.modules and not hasattr(sys, "ps1"):
        from drygpu.machine.libraries import before_torch

        before_torch.review_last_error(error, _settings)


def _offer_plugin() -> None:
    """In an environment where drygpu is not installed, pytest has no entry point to find the plugin by."""
    plugins = list(filter(None, os.environ.get("PYTEST_PLUGINS", "").split(",")))
    if _PYTEST_PLUGIN not in plugins:
        os.environ["PYTEST_PLUGINS"] = ",".join([*plugins, _PYTEST_PLUGIN])


class _Finder:
    """Stays in place after it has answered: libraries call `find_spec("torch")` only to see if it exists."""

    def __init__(self) -> None:
        self._searching = set()  # type: set[str]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "pytest" and _settings and not _TOO_OLD:
            _offer_plugin()
        if name in NEEDED_EARLY and _settings and not _TOO_OLD and "torch" not in sys.modules and not self._searching:
            from drygpu.machine.libraries import before_torch

            stand_in = before_torch.find_spec(name, _settings)
            if stand_in is not None:
                return stand_in
        is_torch = name == "torch" and _settings
        if not (is_torch or name in waiting) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = (_TorchLoader if is_torch else _Loader)(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        for callback in waiting.pop(name, ()):
            callback(sys.modules.get(name, module))


class _TorchLoader(_Loader):
    def create_module(self, spec: "ModuleSpec") -> "Any":
        _stage("before_torch")
        return self._loader.create_module(spec)

    def exec_module(self, module: "ModuleType") -> None:
        from drygpu import collector

        with collector.paused():
            super().exec_module(module)
            _stage("after_torch")
