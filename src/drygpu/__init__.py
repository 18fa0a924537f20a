"""Run multi-GPU PyTorch programs without a GPU, and find the line that would fail on one.

PYTEST_DONT_REWRITE: under `drygpu run` this package is loaded before pytest, which would otherwise warn of it.
"""

# Every Python process of a run imports this file, whatever its version. So each name loads on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from drygpu.notebook import enable
    from drygpu.placement import load_state, place, unwrap

__version__ = "0.1.0"
__all__ = ["__version__", "enable", "load_state", "place", "unwrap"]

_HOMES = {"enable": "notebook", "load_state": "placement", "place": "placement", "unwrap": "placement"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
