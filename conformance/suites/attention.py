"""Random problems of attention: which kernel CUDA picks, and whether forward and backward then run."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.verdicts import Verdicts, in_workers, same_outcome, verdict_of

_PROBLEMS = 1200
_OVER_GRID = 65536  # one more than a CUDA grid's second and third dimensions hold

# The first value of each is the usual one. A problem departs from it in a few, so that most of them are legal.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "batch": (2, 0, 1, _OVER_GRID),
    "heads": (2, 1, 4, _OVER_GRID),
    "key_batch": (None, 1),
    "key_heads": (None, 1, 2),
    "value_heads": (None, 1),
    "grouped": (False, True),
    "queries": (2, 0, 1, 3),
    "keys": (2, 0, 1, 3),
    "width": (8, 1, 4, 6, 12, 128, 136, 192, 200, 232, 256, 264),
    "value_width": (None, 4, 16, 128),
    "mask": (None, "bool", "same", "float32", "float64", "row", "vector", "3d", "column", "transposed", "learned"),
    "dropout": (0.0, 0.1, 0.25),
    "causal": (False, True),
    "layout": (None, "offset", "strided", "padded", "3d"),
    "deterministic": (False, True),
}

scores = same_outcome("kernel and outcome")


def _problems() -> dict[str, dict[str, Any]]:
    chance = random.Random(0)
    problems: dict[str, dict[str, Any]] = {}
    while len(problems) < _PROBLEMS:
        unusual = {
            name: chance.choice(_CHOICES[name][1:]) for name in chance.sample(list(_CHOICES), chance.randint(1, 4))
        }
        sizes = [unusual.get(name) or 8 for name in ("batch", "heads", "width", "value_width")]
        if _OVER_GRID in sizes and sorted(sizes)[-2] > 16:  # too slow on a CPU
            continue
        if _OVER_GRID in sizes and chance.random() < 0.5:  # each takes a second
            continue
        unusual["dtype"] = chance.choice(("float16", "float16", "bfloat16", "float32", "float32", "float64"))
        unusual["train"] = chance.random() < 0.6
        unusual["only"] = chance.choice((*[None] * 4, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"))
        problems[" ".join(f"{name}={value}" for name, value in unusual.items() if value is not None)] = unusual
    return problems


def _tensor(shape: list[int], problem: dict[str, Any]) -> torch.Tensor:
    *outer, width = shape
    cut = {"offset": slice(1, width + 1), "strided": slice(0, 2 * width, 2), "padded": slice(0, width)}
    room = {"offset": width + 8, "strided": 2 * width, "padded": width + 1}.get(problem["layout"], width)
    whole = torch.zeros(*outer, room, dtype=getattr(torch, problem["dtype"]), device="cuda")
    tensor = whole[..., cut.get(problem["layout"], slice(None))]
    return (tensor.flatten(0, 1) if problem["layout"] == "3d" else tensor).requires_grad_(problem["train"])


def _mask(problem: dict[str, Any]) -> torch.Tensor | None:
    kind, queries, keys = problem["mask"], problem["queries"], problem["keys"]
    if kind is None:
        return None
    shapes = {"row": (1, 1, 1, keys), "vector": (keys,), "3d": (1, queries, keys), "column": (queries, 1)}
    dtype = getattr(torch, kind if kind in ("bool", "float32", "float64") else problem["dtype"])
    if kind == "transposed":
        return torch.ones(keys, queries, dtype=dtype, device="cuda").t()
    return torch.ones(shapes.get(kind, (queries, keys)), dtype=dtype, device="cuda", requires_grad=kind == "learned")


def _run(unusual: dict[str, Any]) -> str:
    problem = {name: values[0] for name, values in _CHOICES.items()} | unusual
    key_batch, key_heads = problem["key_batch"] or problem["batch"], problem["key_heads"] or problem["heads"]
    value_shape = [problem["value_heads"] or key_heads, problem["keys"], problem["value_width"] or problem["width"]]
    query = _tensor([problem[name] for name in ("batch", "heads", "queries", "width")], problem)
    key = _tensor([key_batch, key_heads, problem["keys"], problem["width"]], problem)
    arguments = (query, key, _tensor([key_batch, *value_shape], problem), _mask(problem))
    options = {"dropout_p": problem["dropout"], "is_causal": problem["causal"], "enable_gqa": problem["grouped"]}
    torch._C._set_deterministic_algorithms(problem["deterministic"])
    with sdpa_kernel(getattr(SDPBackend, problem["only"])) if problem["only"] else contextlib.nullcontext():
        kernel = SDPBackend(torch._fused_sdp_choice(*arguments, **options))
        if kernel != SDPBackend.CUDNN_ATTENTION:  # cuDNN plans its own kernels, which the oracle cannot show
            out = torch.nn.functional.scaled_dot_product_attention(*arguments, **options)
            if out.requires_grad:
                out.sum().backward()
    return kernel.name


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    problems = {name: problem for name, problem in _problems().items() if is_wanted(name)}
    return in_workers({name: functools.partial(verdict_of, functools.partial(_run, p)) for name, p in problems.items()})
