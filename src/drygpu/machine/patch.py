"""The only way in which drygpu changes torch, or any other package.

Every change is listed in `TABLE`, which `drygpu doctor --patches` prints. A name that has gone from the package is
never passed over: the run ends with status 125, or goes on as "not fully checked" if the name was only observed.
The exceptions are the names that compat.py lists as absent from this release of torch.
Replacements are plain Python functions, because dynamo hashes the members of `torch._C`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal

import torch
from torch.compiler import is_dynamo_compiling

from drygpu.machine import bootstrap, compat
from drygpu.machine.start import startup
from drygpu.protocol import records
from drygpu.settings import SetupError

How = Literal["replace", "add", "wrap", "observe"]
TABLE: dict[str, How] = {}  # by dotted name


def replace(owner: Any, /, **members: Any) -> None:
    """Replace members that `owner` must have."""
    for name, value in members.items():
        if not compat.lacks(owner, name):
            _original(owner, name)
            _set(owner, name, value, "replace")


def add(owner: Any, /, **members: Any) -> None:
    """Set members that some wheels or releases lack."""
    for name, value in members.items():
        _set(owner, name, value, "add")


def wrap(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Replace a member that `owner` must have with `make(original)`."""
    if not compat.lacks(owner, name):
        _set(owner, name, make(_original(owner, name)), "wrap")


def observe(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    """Call `before(caller's frame, *arguments)` and `after(caller's frame, result, *arguments)` around a function.

    The program cannot tell: an observer's error goes to the report, and the wrapper leaves no frame in tracebacks.
    """
    if compat.lacks(owner, name):
        return
    what = f"observing {_dotted(owner, name)}"
    try:
        original = _original(owner, name)
    except SetupError:
        records.write_fault(what)
        return

    # This runs for every attribute of every module, so it uses plain `try`: a context manager costs three calls.
    @functools.wraps(original)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return original(*arguments, **keywords)
        if before is not None:
            try:
                before(sys._getframe().f_back, *arguments, **keywords)
            except Exception as error:
                _observer_failed(what, error)
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            hide_own_frames(error)
            raise
        if after is not None:
            try:
                after(sys._getframe().f_back, result, *arguments, **keywords)
            except Exception as error:
                _observer_failed(what, error)
        return result

    # torch.compile tells the methods of nn.Module apart by their code, so each wrapper needs its own.
    observed.__code__ = observed.__code__.replace()  # type: ignore[attr-defined]
    never_compile(observed, or_its_calls=False)
    for observer in (before, after):
        if observer is not None:
            never_compile(observer)
    _set(owner, name, observed, "observe")


def hook(observer: Callable[..., None]) -> Callable[..., None]:
    """A function for one of PyTorch's global hooks. It calls `observer(caller's frame, *arguments)` as above."""

    def hooked(*arguments: Any) -> None:
        if not is_dynamo_compiling():
            try:
                observer(sys._getframe(1), *arguments)
            except Exception as error:
                _observer_failed(f"observing with {observer.__name__}", error)

    never_compile(hooked)
    return hooked


def hide_own_frames(error: BaseException) -> None:
    """Call in a wrapper's handler, before a bare `raise`: the program's traceback then leaves the wrapper out."""
    link = error.__traceback__
    own = link and link.tb_frame.f_globals
    while link is not None and link.tb_frame.f_globals is own:
        link = link.tb_next
    error.__traceback__ = link


def never_compile(function: Callable[..., Any], or_its_calls: bool = True) -> None:
    """After a graph break, torch.compile takes every frame that starts for the user's. Tell it that this one is not."""
    if code := getattr(function, "__code__", None):
        compat.skip_compilation(code, or_its_calls)


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` now if the module is loaded, else as soon as it is, so that start-up imports less."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not getattr(spec, "_initializing", False):
        bootstrap.when_imported(name, startup.or_exit()(callback))
        return

    # The module is still running, because its own `import torch` has started drygpu.
    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing":  # Python clears this flag when the module has run
                self.__class__ = ModuleSpec  # type: ignore[assignment]
                when_imported(name, callback)

    spec.__class__ = Watched


def awaited_modules() -> list[str]:
    """The modules that will be patched if they are imported."""
    return sorted(bootstrap.waiting)


def _observer_failed(what: str, error: Exception) -> None:
    """Arguments that do not fit the observer do not fit the function either, and the program hears so from torch."""
    never_entered = error.__traceback__ is not None and error.__traceback__.tb_next is None
    if not (never_entered and isinstance(error, TypeError)):
        records.write_fault(what)


def _dotted(owner: Any, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    named = owner if isinstance(owner, type) else type(owner)
    return f"{named.__module__}.{named.__qualname__}.{name}"


def _original(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise SetupError(
            f"{_dotted(owner, name)} is missing beside torch {torch.__version__}, and drygpu needs it. "
            "Upgrade drygpu, or use an earlier release of that package."
        ) from None


def _set(owner: Any, name: str, value: Any, how: How) -> None:
    if getattr(value, "__name__", None) == "<lambda>":
        value.__name__ = value.__qualname__ = name
    setattr(owner, name, value)
    TABLE[_dotted(owner, name)] = how
