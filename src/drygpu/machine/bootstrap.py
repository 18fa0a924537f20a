"""Waits in every Python process of a run for `import torch`, and only then does any work.

Reached from `site/sitecustomize.py` and from the installed `drygpu.pth`. Python swallows errors in both, so
whatever can fail happens inside the import. Like sitecustomize, this file stays valid in any Python 3.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TOO_OLD = sys.version_info < (3, 10)
_PYTEST_PLUGIN = "drygpu.testing.injected"
_SETTINGS = "DRYGPU_SETTINGS"  # settings.VARIABLE, which is too slow to import here


def activate() -> None:
    """Give this process the run's devices, now if torch is loaded and otherwise when it is. Idempotent."""
    settings = os.environ.get(_SETTINGS)
    if not settings:
        return
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != __name__]
    sys.meta_path.insert(0, _TorchFinder(settings))
    if "torch" in sys.modules:
        _stage("after_torch", settings)


def _stage(name: str, settings: str) -> None:
    if _TOO_OLD:
        print("drygpu:", sys.executable, "is too old. Use Python 3.10 or newer.", file=sys.stderr, flush=True)
        os._exit(125)
    from drygpu.machine.start import startup

    getattr(startup, name)(settings)


def _offer_plugin() -> None:
    """In an environment where drygpu is not installed, pytest has no entry point to find the plugin by."""
    plugins = list(filter(None, os.environ.get("PYTEST_PLUGINS", "").split(",")))
    if _PYTEST_PLUGIN not in plugins:
        os.environ["PYTEST_PLUGINS"] = ",".join([*plugins, _PYTEST_PLUGIN])


class _TorchFinder:
    """Stays in place after it has answered: libraries call `find_spec("torch")` only to see if it exists."""

    def __init__(self, settings: str) -> None:
        self._settings = settings  # kept, because the program may clear its environment
        self._searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "pytest" and not _TOO_OLD:
            _offer_plugin()
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _TorchLoader(spec.loader, self._settings)  # type: ignore[assignment]
        return spec


class _TorchLoader:
    """torch's own loader, with a step before it and a step after it."""

    def __init__(self, loader: "Any", settings: str) -> None:
        self._loader = loader
        self._settings = settings

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: "ModuleSpec") -> "Any":
        _stage("before_torch", self._settings)
        return self._loader.create_module(spec)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        from drygpu.machine.start.install import without_collection

        with without_collection():
            self._loader.exec_module(module)
            _stage("after_torch", self._settings)
