"""A few values of every weight: enough to know a model again in another precision, which a checksum can't."""

from __future__ import annotations

from typing import Any

import torch

from trace_remote.engine.matrices import is_transposed

VALUES = 16
ROUGH = "~"
"""Ends the name of values that were read from a quantised matrix."""


def sketch(model: Any) -> dict[str, torch.Tensor]:
    """By name, for the weights of an nnsight model that can be read. Those in a sandbox can't."""
    values = {}
    for path, module in model._module.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_meta and (offloaded := getattr(getattr(module, "_hf_hook", None), "weights_map", None)):
                weight = offloaded[name]
            if weight.is_meta or not weight.numel():
                continue
            if (
                type(weight) in (torch.nn.Parameter, torch.Tensor)
                and weight.is_floating_point()
                and weight.itemsize > 1
            ):
                matrix = weight.detach().T if is_transposed(module) and name == "weight" else weight.detach()
                values[f"{path}.{name}"] = matrix[_places(matrix.shape)].float().cpu().expand(VALUES)
            elif name == "weight" and hasattr(module, "in_features"):
                values[f"{path}.{name}{ROUGH}"] = _probed(module, weight.device, model._module.dtype)
    return values


def _places(shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    # A large prime spreads them over rows and columns.
    return torch.unravel_index(torch.arange(1, VALUES + 1) * 2_147_483_647 % torch.Size(shape).numel(), shape)


def _probed(module: Any, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """However a matrix is packed, a unit vector brings out a column of it."""
    rows, columns = _places((module.out_features, module.in_features))
    units = torch.zeros(VALUES + 1, module.in_features)
    units[range(VALUES), columns] = 1
    with torch.no_grad():
        outputs = module(units.to(device, dtype)).float().cpu()
    return (outputs[:-1] - outputs[-1])[range(VALUES), rows]


def first_difference(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor], tolerance: float) -> str | None:
    """The name of a weight that differs by more than that share, or by more than quantising explains; else None."""
    others = {name.removesuffix(ROUGH): values for name, values in theirs.items()}
    rough = {}
    for marked, values in ours.items():
        name = marked.removesuffix(ROUGH)
        if name in others:
            error = float((values - others[name]).norm() / (values.norm() + 1e-4))
            if marked != name or name not in theirs:
                rough[name] = error
            elif not error <= tolerance:
                return name
    # Four bits move a weight by a tenth of its size, as a rule.
    if rough and not (sum(rough.values()) / len(rough) < 0.25 and max(rough.values()) < 0.8):
        return max(rough, key=lambda name: rough[name])
    return None
