"""`apex.amp`: its four levels of mixed precision, with loss scaling and master weights. O1 uses torch's autocast."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]

# The model's dtype, whether operators cast, whether batch norm stays float32, master weights, and the loss scale.
_LEVELS = {
    "O0": (torch.float32, False, False, False, 1.0),
    "O1": (None, True, False, False, "dynamic"),
    "O2": (torch.float16, False, True, True, "dynamic"),
    "O3": (torch.float16, False, False, False, 1.0),
}
_FIRST_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2000  # apex's


@dataclass
class _Scaler:
    is_dynamic: bool
    loss_scale: float
    least: float
    most: float
    unskipped: int = 0

    def update(self, has_overflow: bool) -> None:
        self.unskipped = 0 if has_overflow else self.unskipped + 1
        if has_overflow:
            self.loss_scale = max(self.loss_scale / 2, self.least)
        elif self.is_dynamic and self.unskipped == _STEPS_TO_DOUBLE:
            self.loss_scale, self.unskipped = min(self.loss_scale * 2, self.most), 0


@dataclass
class _Stash:
    """What amp keeps on an optimizer."""

    wants_masters: bool
    originals: dict[Tensor, Tensor] = field(default_factory=dict)  # the model's parameter for each master
    earlier: dict[Tensor, Tensor | None] | None = None  # unscaled gradients, while the parameters hold scaled ones
    skip_message: str = ""


_scalers: list[_Scaler] | None = None  # None until `initialize`, and empty if amp is disabled
_casts = False  # whether operators cast their arguments, as in O1


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    global _scalers, _casts
    result, _scalers = models if optimizers is None else (models, optimizers), []
    if not enabled:
        return result
    if opt_level not in _LEVELS:
        raise RuntimeError(f"Unexpected optimization level {opt_level}. Options are 'O0', 'O1', 'O2', 'O3'.")
    given = cast_model_type, patch_torch_functions, keep_batchnorm_fp32, master_weights, loss_scale
    chosen: list[Any] = [usual if own is None else own for usual, own in zip(_LEVELS[opt_level], given, strict=True)]
    dtype, casts, keeps_norms, wants_masters, scale = chosen
    if not isinstance(optimizers, (Optimizer, list, type(None))):
        raise TypeError("optimizers must be either a single optimizer or a list of optimizers.")
    if not isinstance(models, (nn.Module, list)):
        raise TypeError("models must be either a single model or a list of models.")
    for model in _listed(models):
        _check(model)
    for model in _listed(models):
        _convert(model, dtype, keeps_norms not in (False, "False"), cast_model_outputs)
    for optimizer in _listed(optimizers or []):
        _prepare(optimizer, wants_masters)
    first = min(_FIRST_SCALE, max_loss_scale) if scale == "dynamic" else float(scale)
    _scalers = [_Scaler(scale == "dynamic", first, min_loss_scale or 0, max_loss_scale) for _ in range(num_losses)]
    if _casts := casts:  # apex casts everywhere from here on, in the loss too
        torch.set_autocast_cache_enabled(False)
        torch.set_autocast_dtype("cuda", torch.float16)
        torch.set_autocast_enabled("cuda", True)
    return result


def _listed(one_or_many: Any) -> list[Any]:
    return one_or_many if isinstance(one_or_many, list) else [one_or_many]


def _check(model: nn.Module) -> None:
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        raise RuntimeError(
            f"Incoming model is an instance of torch.nn.parallel.{type(model).__name__}. Parallel wrappers should only "
            "be applied to the model(s) AFTER \nthe model(s) have been returned from amp.initialize."
        )
    for kind, tensors in ("param", model.named_parameters()), ("buffer", model.named_buffers()):
        for name, tensor in tensors:
            if tensor.is_floating_point() and (tensor.dtype == torch.float16 or not tensor.is_cuda):
                raise RuntimeError(f"Found {kind} {name} with type {tensor.type()}, expected torch.cuda.FloatTensor.")


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(dtype) if dtype and each.is_floating_point() else each, values)


def _save_in_float32(module: nn.Module, state: dict[str, Any], *rest: Any) -> None:
    state.update({key: value.float() for key, value in state.items() if getattr(value, "dtype", None) == torch.float16})


def _convert(model: nn.Module, dtype: torch.dtype | None, keeps_norms: bool, output_dtype: torch.dtype | None) -> None:
    if dtype:
        for layer in model.modules():
            if not (keeps_norms and isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine):
                layer._apply(lambda tensor: _cast(tensor, dtype), recurse=False)
            layer._register_state_dict_hook(_save_in_float32)
        model.register_forward_pre_hook(lambda _, *arguments: _cast(arguments, dtype), with_kwargs=True)
    if dtype or output_dtype:
        model.register_forward_hook(lambda _, inputs, output: _cast(output, output_dtype or torch.float32))


def _prepare(optimizer: Any, wants_masters: bool) -> None:
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError("A given optimizer should only be passed through amp.initialize once.")
    optimizer.load_state_dict(optimizer.state_dict())  # which casts its state as the parameters were cast
    stash = optimizer._amp_stash = _Stash(wants_masters)
    plain_step, plain_zero_grad = optimizer.step, optimizer.zero_grad

    def step(self: Optimizer, closure: Any = None) -> Any:
        if closure is not None and (stash.originals or stash.skip_message):
            raise RuntimeError("Currently, Amp does not support closure use with optimizers.")
        result = None
        if stash.skip_message:
            print(stash.skip_message)
        else:
            with disable_casts():
                result = plain_step(*filter(None, [closure]))
        for master, original in stash.originals.items():
            original.data.copy_(master.data)
            master.grad = None
        stash.skip_message = ""
        return result

    def zero_grad(self: Optimizer, *args: Any, **options: Any) -> None:
        plain_zero_grad(*args, **options)
        for original in stash.originals.values():
            original.grad = None

    optimizer.step, optimizer.zero_grad = (types.MethodType(method, optimizer) for method in (step, zero_grad))


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _before_backward(optimizer: Any) -> None:
    """Masters are made only now, so that they start from the weights that a parallel wrapper has broadcast."""
    stash = optimizer._amp_stash
    for group in optimizer.param_groups if stash.wants_masters else ():
        for position, original in enumerate(group["params"]):
            if original.dtype == torch.float16 and original.requires_grad:
                master = group["params"][position] = original.detach().float().requires_grad_()
                stash.originals[master] = original
                if original in optimizer.state:
                    optimizer.state[master] = _cast(optimizer.state.pop(original), torch.float32)
    if stash.earlier is None:
        stash.earlier = {parameter: parameter.grad for parameter in master_params(optimizer)}
        for parameter in (*stash.earlier, *stash.originals.values()):
            parameter.grad = None


def _unscale(optimizer: Any, scale: float) -> bool:
    """Unscale the new gradients, add the earlier ones to them, and return whether any has overflowed."""
    stash, has_overflow = optimizer._amp_stash, False
    for parameter, earlier in stash.earlier.items():
        if (scaled := stash.originals.get(parameter, parameter).grad) is None:
            parameter.grad = earlier
            continue
        has_overflow |= not (scaled._values() if scaled.is_sparse else scaled).isfinite().all()
        grad = scaled.to(parameter.dtype).div_(scale)
        parameter.grad = grad if earlier is None else grad.add_(earlier)
    stash.earlier = None
    return has_overflow


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if _scalers is None:
        raise RuntimeError("Invoked 'with amp.scale_loss`, but internal Amp state has not been initialized.")
    if not _scalers:
        yield loss
        return
    scaler = _scalers[loss_id]
    for optimizer in _listed(optimizers):
        _before_backward(optimizer)
    with disable_casts():
        yield loss.float() * scaler.loss_scale
        if delay_unscale:
            return
        overflows = [_unscale(optimizer, scaler.loss_scale) for optimizer in _listed(optimizers)]
    if not delay_overflow_check:
        scaler.update(skips := scaler.is_dynamic and any(overflows))
        for optimizer in _listed(optimizers) if skips else ():
            optimizer._amp_stash.skip_message = (
                f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scaler.loss_scale}"
            )


def disable_casts() -> Any:
    return torch.autocast("cuda", enabled=False)


def _casting(function: Callable[..., Any], dtype: torch.dtype | None) -> Callable[..., Any]:
    """In O1, cast the function's floating GPU arguments to `dtype`, or if that is None to the widest among them."""

    @functools.wraps(function)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_cuda]
        dtypes = [each.dtype for each in tensors if each.is_floating_point()]
        if _casts and dtypes and torch.is_autocast_enabled("cuda"):
            chosen = dtype or functools.reduce(torch.promote_types, dtypes)
            args, kwargs = tree_map_only(Tensor, lambda x: _cast(x, chosen) if x.is_cuda else x, (args, kwargs))
        return function(*args, **kwargs)

    return cast_and_call


def _register(module: Any, name: str, dtype: torch.dtype | None) -> None:
    if not hasattr(module, name):
        raise ValueError(f"No function named {name} in module {module}.")
    setattr(module, name, _casting(getattr(module, name), dtype))


half_function = functools.partial(_casting, dtype=torch.float16)
float_function = functools.partial(_casting, dtype=torch.float32)
promote_function = functools.partial(_casting, dtype=None)
register_half_function = functools.partial(_register, dtype=torch.float16)
register_float_function = functools.partial(_register, dtype=torch.float32)
register_promote_function = functools.partial(_register, dtype=None)


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    state = {} if destination is None else destination
    for number, scaler in enumerate(_scalers or ()):
        state[f"loss_scaler{number}"] = {"loss_scale": scaler.loss_scale, "unskipped": scaler.unskipped}
    return state


def load_state_dict(state_dict: dict[str, Any]) -> None:
    if unexpected := [f'"{key}"' for key in state_dict if "loss_scaler" not in key]:
        raise RuntimeError(
            f"Error(s) in loading state_dict. Unexpected key(s) in state_dict: {', '.join(unexpected)}. "
        )
    for scaler, saved in zip(_scalers or (), state_dict.values(), strict=False):
        scaler.loss_scale, scaler.unskipped = saved["loss_scale"], saved["unskipped"]
