"""`check`: what a study of a model would take, from its config and tokenizer alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from trace_remote.api.loading import load
from trace_remote.backends.budget import CPU_WORKING_BYTES
from trace_remote.backends.local.cpu.products import faster_products
from trace_remote.engine.matrix_rate import matrix_rate
from trace_remote.models.checkpoint import SPREADS, Checkpoint, choose_device, choose_dtype, quantization_config
from trace_remote.models.standin import stand_in
from trace_remote.models.structure import read_structure

ROLES = ("embedding", "hidden", "attn", "mlp", "attn_projection", "mlp_projection", "head")
BYTES_PER_WEIGHT = {"nf4": 0.5625, "int8": 1}
EFFICIENCY = 0.7
"""The share of the matrix rate that a study sustains."""


@dataclass(frozen=True)
class Check:
    name: str
    parameters: int
    layers: int
    modules: dict[str, str]
    """Each role's path, with * for the layer."""
    path: str
    reason: str
    device: str
    precision: str
    weight_bytes: float
    working_bytes: float
    free_bytes: float
    facts: int
    seconds: float
    """For the three experiments with default settings, on ten-token facts."""


def check(
    name: str,
    *,
    n: int = 100,
    revision: str | None = None,
    dtype: Any = None,
    device_map: Any = None,
    quantize: str | None = None,
    bos: bool | None = None,
    modules: Mapping[str, str] | None = None,
    trust_remote_code: bool = False,
) -> Check:
    """Find a model's layout and path on random weights in its shape, and estimate a study of `n` facts."""
    checkpoint = Checkpoint(name, revision, trust_remote_code)
    skeleton = checkpoint.skeleton()
    device = choose_device(device_map if isinstance(device_map, str) and device_map not in SPREADS else None)
    precision = choose_dtype(dtype, device, checkpoint.config())
    if quantize:
        quantization_config(quantize, precision)
    trial = stand_in(skeleton, modules or {}, trust_remote_code)
    model = load(trial, tokenizer=checkpoint.tokenizer(), name=name, bos=bos, modules=modules)

    blocks = [skeleton.get_submodule(path) for path in read_structure(skeleton, modules or {})["blocks"]]
    in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    dtype_name = str(precision).removeprefix("torch.")
    with (device == "cpu" and faster_products()) or nullcontext():
        rate = matrix_rate(device, dtype_name)
    head = model.layout["width"] * model.layout["vocabulary"]
    flops = _study_flops(len(blocks), sum(map(_active, blocks)) / len(blocks), head, model.path)
    return Check(
        name=name,
        parameters=parameters,
        layers=len(blocks),
        modules={role: _pattern(model.layout[role]) for role in ROLES},  # type: ignore[literal-required]
        path=model.path,
        reason=model.reason,
        device=device,
        precision=quantize or dtype_name,
        weight_bytes=(parameters - in_blocks) * precision.itemsize
        + in_blocks * BYTES_PER_WEIGHT.get(quantize or "", precision.itemsize),
        working_bytes=2 * CPU_WORKING_BYTES,
        free_bytes=torch.cuda.mem_get_info(device)[0] if "cuda" in device else psutil.virtual_memory().available,
        facts=n,
        seconds=n * flops / (EFFICIENCY * rate),
    )


def _pattern(paths: str | list[str | None]) -> str:
    if isinstance(paths, str):
        return paths
    return " or ".join(dict.fromkeys(re.sub(r"\.\d+\b", ".*", path, count=1) if path else "none" for path in paths))


def _active(block: Any) -> float:
    """The block's parameters that one token meets: of a mixture, only the experts that it is routed to."""
    config = next((module.config for module in block.modules() if hasattr(module, "config")), None)
    routed = getattr(config, "num_experts_per_tok", None)
    return sum(
        parameter.numel() * (routed / len(parameter) if routed and parameter.ndim == 3 and "expert" in name else 1)
        for name, parameter in block.named_parameters()
    )


def _study_flops(layers: int, block: float, head: int, path: str) -> float:
    """For one fact of ten tokens whose subject is the first three, with ten noise samples and a window of ten."""
    above = layers * (layers - 1) / 2
    windows = sum(layers - max(0, layer - 5) for layer in range(layers))
    if path.startswith("packed"):
        tokens = 0.8 * (55 * (above + 2 * windows) + 8 * 5 * above)
    else:
        tokens = 100 * (above + 2 * windows) + 10 * 5 * above
    return 10 * 2 * (tokens * block + 35 * layers * head)
