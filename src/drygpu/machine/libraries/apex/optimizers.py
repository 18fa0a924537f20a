"""`apex.optimizers`: Adam, LAMB and SGD, with the real ones' options and the names of their state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from drygpu.machine import unsupported
from drygpu.machine.libraries import fused_steps

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]

Group = dict[str, Any]


class _Fused(torch.optim.Optimizer):
    _dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.float32)
    _dtype_names = "fp16 and fp32"

    def __init__(self, params: Any, defaults: Group, set_grad_none: bool, amsgrad: bool = False) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support the AMSGrad variant.")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def zero_grad(self) -> None:
        """As apex's, it takes no `set_to_none`, and ends in torch's default either way."""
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

    def _with_moments(self, p: Tensor, dtype: torch.dtype) -> list[Tensor]:
        state = self.state[p]
        if not state:
            state.update({name: torch.zeros_like(p, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")})
        return [p.grad, p, state["exp_avg"], state["exp_avg_sq"]]

    def _adam_numbers(self, group: Group) -> tuple[Any, ...]:
        """This counts the step, which apex does for a whole group."""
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

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in work:
            numbers = self._adam_numbers(group)
            for p in params:
                fused_steps.step("adam", self._with_moments(p, torch.float32), group["lr"], *numbers)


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
        norm = sum(float(p.grad.norm(dtype=torch.float32)) ** 2 for _, params in work for p in params) ** 0.5
        largest = self.defaults["max_grad_norm"]
        clip = norm / largest if norm > largest > 0 else 1
        for group, params in work:
            adapts = self.use_nvlamb or group["weight_decay"] != 0
            share = 1 - group["betas"][0] if group["grad_averaging"] else 1
            numbers = group["lr"], clip, adapts, share, *self._adam_numbers(group)
            for p in params:
                fused_steps.step("lamb", self._with_moments(p, p.dtype), *numbers)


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
