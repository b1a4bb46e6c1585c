"""PEFT adapters: which parts of a model are theirs, which are in force, and the model with them merged in.

PEFT wraps each module that it adapts and moves no other, so a path means the same with and without an adapter.
"""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trace_remote.errors import TraceError, first_line

_WRAPPED = ("base_layer", "original_module")


def unwrapped(hf: Any) -> Any:
    """The transformers model inside PEFT's or torch.compile's wrapper."""
    hf = hf._modules.get("_orig_mod", hf)
    if type(hf).__name__ == "PeftMixedModel":
        return hf.base_model.model
    return hf.get_base_model() if hasattr(type(hf), "get_base_model") else hf


def require_traceable(hf: Any) -> None:
    for name in hf.active_adapters if hasattr(type(hf), "get_base_model") else ():
        config = hf.peft_config[name]
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise TraceError(
                f"The adapter {name!r} adds tokens to the prompt or waits for certain ones, so it can't be traced: "
                "use one that changes matrices, such as LoRA."
            )


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def base_layer(module: Any) -> Any:
    """The model's own module, whether an adapter wraps it or not."""
    while is_adapter_layer(module):
        module = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module.original_module
    return module


def outer_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules`, without what lies inside adapters' layers."""
    yield path, module
    if not is_adapter_layer(module):
        for name, child in module.named_children():
            yield from outer_modules(child, f"{path}.{name}" if path else name)


def adapter_layers(root: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in outer_modules(root) if is_adapter_layer(module)}


def added_modules(root: nn.Module) -> set[nn.Module]:
    """Those that the base model lacks."""
    layers = adapter_layers(root).values()
    return {module for layer in layers for module in layer.modules()} - {
        module for layer in layers for module in base_layer(layer).modules()
    }


def _in_force(layer: Any) -> list[str]:
    held = {part for name, _ in layer.named_parameters() for part in name.split(".")}
    return [] if layer.disable_adapters else [name for name in layer.active_adapters if name in held]


def active_names(root: nn.Module) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for layer in adapter_layers(root).values() for name in _in_force(layer)))


def active_values(root: nn.Module) -> dict[str, Any]:
    """The tensors and factors of the adapters in force, under names that do not depend on what those are called."""
    values = {}
    for path, layer in adapter_layers(root).items():
        for index, adapter in enumerate(_in_force(layer)):
            values[f"{path}.scaling.{index}"] = getattr(layer, "scaling", {}).get(adapter)
            for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
                if adapter in name.split("."):
                    values[f"{path}.{_renamed(name, adapter, index)}"] = tensor
    return values


def _renamed(name: str, adapter: str, index: int) -> str:
    return ".".join(f"default{index or ''}" if part == adapter else part for part in name.split("."))


def is_adapters(name: str) -> bool:
    """For a name that `in_force_only` gave."""
    return bool(re.search(r"\.default\d*(\.|$)", name))


def plain_name(name: str) -> str:
    """A module's or a weight's name as the base model has it."""
    return ".".join(part for part in name.removeprefix("base_model.model.").split(".") if part not in _WRAPPED)


def in_force_only(root: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """Values by the names of the model's weights, without those of idle adapters, and named as in `active_values`."""
    added, layers = added_modules(root), adapter_layers(root)
    owners = {path for path, module in root.named_modules() if module in added}
    kept = {}
    for name, value in values.items():
        if name.rpartition(".")[0] not in owners:
            kept[plain_name(name)] = value
            continue
        path = next(path for path in layers if name.startswith(f"{path}."))
        for index, adapter in enumerate(_in_force(layers[path])):
            if adapter in name[len(path) :].split("."):
                kept[path + _renamed(name[len(path) :], adapter, index)] = value
    return kept


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise TraceError(
            f"The adapter can't be merged into {path} ({first_line(error)}): keep the edit file beside the adapter."
        ) from error


def merged(root: Any) -> Any:
    """A copy without adapters, whose weights hold those in force. It shares the weights that they don't touch."""
    clone = copy.deepcopy(root, {id(tensor): tensor for tensor in [*root.parameters(), *root.buffers()]})
    for path, layer in adapter_layers(clone).items():
        layer = copy.deepcopy(layer)
        names = _in_force(layer)
        with warnings.catch_warnings(action="ignore"), _explained(path):  # of layers that are merged already
            if hasattr(layer, "unload_and_optionally_merge_module"):
                plain = layer.unload_and_optionally_merge_module(bool(names), True, names) if names else None
            else:
                plain = layer.merge(adapter_names=names) if names else None
        clone.set_submodule(path, plain or base_layer(layer))
    if clone.get_output_embeddings().weight is not clone.get_input_embeddings().weight:
        clone.config.tie_word_embeddings = False
    vars(clone).pop("peft_config", None)
    clone._hf_peft_config_loaded = False
    return clone
