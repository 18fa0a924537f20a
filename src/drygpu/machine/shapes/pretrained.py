"""transformers' `from_pretrained` with the configuration alone: the weights are made up, and none is downloaded."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import patch, values
from drygpu.protocol import records

_DOWNLOAD_OPTIONS = "cache_dir force_download local_files_only proxies revision subfolder token".split()
_WEIGHT_FILE_OPTIONS = ("use_safetensors", "variant", "from_tf", "from_flax")


def install() -> None:
    patch.when_imported(
        "transformers.modeling_utils", lambda module: patch.wrap(module.PreTrainedModel, "from_pretrained", _hollow)
    )


def _hollow(bound: Any) -> Any:
    original: Callable[..., Any] = bound.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        source = pretrained_model_name_or_path
        is_adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path")
        if source is None or options.get("state_dict") is not None or options.get("gguf_file") or is_adapter:
            return original(cls, source, *arguments, **options)
        where = {name: options[name] for name in _DOWNLOAD_OPTIONS if options.get(name) is not None}
        config = options.pop("config", None)
        if not hasattr(config, "to_dict"):
            config, _ = cls.config_class.from_pretrained(config or source, return_unused_kwargs=True, **where)
            settings = [name for name in options if hasattr(config, name) and name not in ("dtype", "torch_dtype")]
            config.update({name: options.pop(name) for name in settings if name != "quantization_config"})
        options = {name: value for name, value in options.items() if name not in _WEIGHT_FILE_OPTIONS}
        records.write_note(f"The weights of {source} were made up from its configuration, and not read.")
        loaded = original(cls, None, *arguments, config=config, state_dict=_weights(cls, config, arguments), **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(source)
        if model.can_generate() and "generation_config" not in options:
            with contextlib.suppress(OSError):  # a model need not have that file
                model.generation_config = type(model.generation_config).from_pretrained(source, **where)
        return loaded

    return classmethod(from_pretrained)


def _weights(cls: Any, config: Any, arguments: tuple[Any, ...]) -> dict[str, torch.Tensor]:
    """Made-up weights for the model. Like a checkpoint's, they have the dtype that the configuration names."""
    stored = vars(config).get("dtype") or vars(config).get("torch_dtype") or torch.float32
    stored = getattr(torch, stored) if isinstance(stored, str) else stored
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = cls(copy.deepcopy(config), *arguments)
    weights = {name: each.to(stored) if each.is_floating_point() else each for name, each in model.state_dict().items()}
    values.make_up(*(each for each in weights.values() if each.is_floating_point()), keep=True)
    return weights
