"""PyTorch's OpInfo database, which has sample arguments for each operator. It needs the package expecttest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree


@contextlib.contextmanager
def operators() -> Iterator[list[Any]]:
    """Inside, CUDA is hidden, so that the samples do not depend on who provides it."""
    with mock.patch("torch.cuda.is_available", lambda: False), mock.patch("torch.cuda.device_count", lambda: 0):
        from torch.testing._internal.common_methods_invocations import op_db

        yield op_db


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def converted(arguments: Any, convert: Callable[[Any], Any]) -> Any:
    return _pytree.tree_map(convert, arguments, is_leaf=lambda value: isinstance(value, torch.Size))
