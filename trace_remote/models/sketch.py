"""A few values of every weight: enough to know a model again in another precision, which a checksum can't.

Runs on NDIF too: see `engine/job.py` for what that allows.
"""

from __future__ import annotations

from typing import Any

import torch

VALUES = 16


def sketch(model: Any) -> dict[str, torch.Tensor]:
    """By name, for the weights of an nnsight model that can be read. Those in a sandbox can't."""
    values = {}
    for path, module in model._module.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_meta and (offloaded := getattr(getattr(module, "_hf_hook", None), "weights_map", None)):
                weight = offloaded[name]
            is_plain = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.is_floating_point()
            if is_plain and weight.numel() and not weight.is_meta:
                # A large prime spreads the choice over rows and columns.
                chosen = torch.arange(1, VALUES + 1) * 2_147_483_647 % weight.numel()
                values[f"{path}.{name}"] = weight.detach().flatten()[chosen].float().cpu()
    return values


def first_difference(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor], tolerance: float) -> str | None:
    """The name of a weight that differs by more than that share, or None."""
    for name, values in ours.items():
        if name in theirs and not (values - theirs[name]).norm() <= tolerance * values.norm() + 1e-6:
            return name
    return None
