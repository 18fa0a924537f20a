"""Reaches every Python process of a run through PYTHONPATH, even one of another environment.

This folder holds nothing else, so such a process sees the launcher's drygpu and none of its neighbours.
The file stays valid in any Python 3: a run may start system tools that are older than drygpu supports.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _activate() -> None:
    loaded = sys.modules.get("drygpu")
    if loaded is None or list(loaded.__path__) != [_PACKAGE]:
        # This environment's own drygpu may have come first, by its .pth file. Only the launcher's is sure to fit.
        for name in [name for name in sys.modules if name.partition(".")[0] == "drygpu"]:
            del sys.modules[name]
        sys.path.insert(0, os.path.dirname(_PACKAGE))
        try:
            __import__("drygpu")
        finally:
            del sys.path[0]
    from drygpu.machine import bootstrap

    bootstrap.activate()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _activate()
    _run_the_hidden_sitecustomize()
