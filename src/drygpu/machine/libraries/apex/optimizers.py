"""`apex.optimizers`, with the real ones' options and the names of their state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from drygpu.machine import unsupported
from drygpu.machine.libraries import fused_steps

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]

Group = dict[str, Any]
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _gradient_weight(group: Group) -> float:
    """How much of a gradient goes into the first moment."""
    return 1 - group["betas"][0] if group["grad_averaging"] else 1


class _Fused(torch.optim.Optimizer):
    _dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.float32)
    _dtype_names = "fp16 and fp32"

    def __init__(self, params: Any, defaults: Group, set_grad_none: bool, amsgrad: bool = False) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support the AMSGrad variant.")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def zero_grad(self) -> None:
        """apex's takes no `set_to_none`, and sets the gradients to None whatever `set_grad_none` says."""
        super().zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        for p in (p for _, params in work for p in params):
            if p.grad.is_sparse:
                name = type(self).__name__
                raise RuntimeError(f"{name} does not support sparse gradients, please consider SparseAdam instead")
            if p.dtype not in self._dtypes:
                raise RuntimeError(f"{type(self).__name__} only support {self._dtype_names}.")
        self._update(work)
        return loss

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        raise NotImplementedError

    def _with_state(self, p: Tensor, dtype: torch.dtype, names: tuple[str, ...] = _MOMENTS) -> list[Tensor]:
        state = self.state[p]
        if not state:
            state.update({name: torch.zeros_like(p, dtype=dtype) for name in names})
        return [p.grad, p, *(state[name] for name in names)]

    def _adam_numbers(self, group: Group) -> tuple[Any, ...]:
        """Count the step, which apex does for a whole group, and return the numbers that Adam's rule takes."""
        group["step"] = group.get("step", 0) + 1
        options = self.adam_w_mode, group["bias_correction"], group["weight_decay"]
        return *group["betas"], group["eps"], group["step"], *options


class FusedAdam(_Fused):
    _dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if capturable:
            unsupported.refuse("apex's FusedAdam with `capturable=True`")
        if master_weights:
            raise RuntimeError("Master weights is currently only supported with the capturable version.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none, amsgrad)
        self.adam_w_mode = int(adam_w_mode)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = None,
        grad_norms: Any = None,
        grad_scaler: Any = None,
    ) -> Any:
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam has been updated.  Simply initialize it identically to torch.optim.Adam, "
                "and call step() with no arguments."
            )
        return super().step(closure)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in work:
            numbers = self._adam_numbers(group)
            for p in params:
                fused_steps.step("adam", self._with_state(p, torch.float32), group["lr"], *numbers)


class FusedLAMB(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        norms = [p.grad.norm(dtype=torch.float32) for _, params in work for p in params]
        norm = torch.stack(norms).norm() if norms else None
        for group, params in work:
            adapts = self.use_nvlamb or group["weight_decay"] != 0
            numbers = (
                group["lr"],
                self.defaults["max_grad_norm"],
                adapts,
                _gradient_weight(group),
                *self._adam_numbers(group),
            )
            for p in params:
                fused_steps.step("lamb", self._with_state(p, p.dtype), *numbers, scalar=norm)


class FusedSGD(_Fused):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        for name, value in ("learning rate", lr), ("momentum value", momentum), ("weight_decay value", weight_decay):
            if value is not required and value < 0:
                raise ValueError(f"Invalid {name}: {value}")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, set_grad_none)
        self.wd_after_momentum = wd_after_momentum

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in work:
            numbers = [group[name] for name in ("lr", "momentum", "dampening", "nesterov")]
            decays = (0, group["weight_decay"]) if self.wd_after_momentum else (group["weight_decay"], 0)
            for p in params:
                if is_first := "momentum_buffer" not in self.state[p]:
                    self.state[p]["momentum_buffer"] = torch.zeros_like(p)
                fused_steps.step("sgd", [p.grad, p, self.state[p]["momentum_buffer"]], *numbers, is_first, *decays)


class FusedAdagrad(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay}, set_grad_none)
        self.adagrad_w_mode = int(adagrad_w_mode)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in work:
            numbers = group["lr"], group["eps"], self.adagrad_w_mode, group["weight_decay"]
            for p in params:
                fused_steps.step("adagrad", self._with_state(p, p.dtype, ("sum",)), *numbers)


class FusedNovoGrad(_Fused):
    """A group's `exp_avg_sq` has the running norms of its float16 gradients, and those of its float32 gradients."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "norm_type": norm_type}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "init_zero": init_zero}
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.adam_w_mode = int(not reg_inside_moment)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in work:
            if group["norm_type"] not in (0, 2):
                raise RuntimeError("FusedNovoGrad only support l2/inf norm now.")
            by_dtype = [[p for p in params if p.dtype == dtype] for dtype in self._dtypes]
            known = group.get("exp_avg_sq") or [self._first_norms(group, alike) for alike in by_dtype]
            group["exp_avg_sq"] = [norms.to(self.param_groups[0]["params"][0].device) for norms in known]
            numbers = group["lr"], _gradient_weight(group), group["norm_type"] == 2, *self._adam_numbers(group)
            for alike, norms in zip(by_dtype, group["exp_avg_sq"], strict=True):
                assert len(alike) == len(norms), "FusedNovoGrad needs gradients for the same parameters at each step"
                for p, norm in zip(alike, norms, strict=True):
                    fused_steps.step("novograd", self._with_state(p, p.dtype, ("exp_avg",)), *numbers, scalar=norm)

    def _first_norms(self, group: Group, params: list[Tensor]) -> Tensor:
        order = group["norm_type"] or torch.inf
        norms = [0 if group["init_zero"] else p.grad.norm(order, dtype=torch.float32).item() for p in params]
        return torch.tensor(norms, dtype=torch.float32)
