"""Read and replace what a module passes on, whether it returns a tensor or a tuple."""

from __future__ import annotations

from typing import Any

import torch


def module_at(model: Any, path: str) -> Any:
    """The envoy of a module. nnsight renames those that are called like its own attributes, such as `output`."""
    for name in path.split("."):
        model = getattr(model, f"E_{name}" if f"E_{name}" in vars(model) else name)
    return model


def tensor_of(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


def with_tensor(output: Any, tensor: torch.Tensor) -> Any:
    """`output`, with `tensor` in the place of its own."""
    return (tensor, *output[1:]) if isinstance(output, (tuple, list)) else tensor


def state_of(output: Any) -> torch.Tensor:
    """Of a block or a term. Streams (stream, row, token, width) are laid side by side."""
    tensor = tensor_of(output)
    return tensor.movedim(0, 2).flatten(2) if tensor.ndim == 4 else tensor


def with_state(output: Any, state: torch.Tensor) -> Any:
    tensor = tensor_of(output)
    return with_tensor(output, in_streams(state, len(tensor) if tensor.ndim == 4 else None))


def in_streams(state: torch.Tensor, streams: int | None) -> torch.Tensor:
    """The reverse of `state_of`."""
    return state.unflatten(2, (streams, -1)).movedim(2, 0).contiguous() if streams and state.ndim == 3 else state


def claim(tensor: torch.Tensor) -> torch.Tensor:
    """Take the values of an activation that is about to be replaced, and leave it empty.

    A sandbox sends back whatever has been read, in case it was changed in place; this spares it that copy.
    """
    values = tensor.detach()
    tensor.data = tensor.new_empty(0)
    return values


def first_argument(inputs: tuple[tuple, dict]) -> Any:
    args, kwargs = inputs
    return next(iter([*args, *kwargs.values()]), None)


def with_first_argument(inputs: tuple[tuple, dict], tensor: torch.Tensor) -> tuple[tuple, dict]:
    args, kwargs = inputs
    return ((tensor, *args[1:]), kwargs) if args else (args, {**kwargs, next(iter(kwargs)): tensor})


def cache_in(output: Any) -> dict[str, Any]:
    """A model's cache, as the argument by which it takes it back. Its name depends on transformers' release."""
    return {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
