"""What kind of matrix a linear module holds."""

from __future__ import annotations

from typing import Any

from torch import nn


def is_transposed(module: Any) -> bool:
    """Whether its weight is (in, out). The type tells that: a square shape can't."""
    return type(module).__name__ == "Conv1D"


def matrix_shape(module: Any) -> tuple[int, int]:
    """(out, in), however the weight is packed."""
    module = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # under an adapter
    return (module.nf, module.nx) if is_transposed(module) else (module.out_features, module.in_features)


def is_writable(module: Any) -> bool:
    """Whether its weight is an ordinary matrix in memory: not quantised, not offloaded and under no adapter."""
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
