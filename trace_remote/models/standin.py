"""A stand-in for a model that has not been downloaded: its first blocks, in their real shapes, with random weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from trace_remote.models.structure import read_structure

SLAB_STEP = 4096


def stand_in(skeleton: Any, modules: Mapping[str, str], trust_remote_code: bool) -> Any:
    """Enough blocks to include every kind. All matrices are views of one buffer, so it is as big as the largest."""
    structure = read_structure(skeleton, modules)
    depth = max(2, *(kind["layers"][0] + 1 for kind in structure["kinds"]))
    config = copy.deepcopy(skeleton.config)
    # Gemma's table of per-layer inputs has a column for every layer, and would take gigabytes at its real width.
    if has_layer_inputs := getattr(config.get_text_config(), "hidden_size_per_layer_input", 0):
        config.get_text_config().hidden_size_per_layer_input = 8
    # Unlike the meta device, this leaves rotary tables and masks real.
    with init_empty_weights(), torch.random.fork_rng(devices=[]):
        hf = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    del hf.get_submodule(structure["blocks"][0].rpartition(".")[0])[depth:]
    if not has_layer_inputs:
        hf.config.get_text_config().num_hidden_layers = min(depth, len(structure["blocks"]))

    shapes = [parameter.shape for parameter in hf.parameters() if parameter.ndim > 1]
    size = max(shape[-2:].numel() + SLAB_STEP * shape[:-2].numel() for shape in shapes)
    # Drawing billions of numbers is slow; a prime period keeps rows from repeating.
    period = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    values = period.repeat(2 + size // len(period))
    offset = 0
    for module in hf.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            shape = parameter.shape
            offset = (offset + 16 * 7919) % 999_984
            if len(shape) < 2:
                tensor = torch.full(shape, 0.0 if "bias" in name else 1.0)
            else:
                slabs = (shape[:-2].numel(), *shape[-2:])  # one for each expert
                tensor = values.as_strided(slabs, (SLAB_STEP, shape[-1], 1), offset).view(shape)
            setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False))
    return hf.eval()
