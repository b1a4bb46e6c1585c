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
from trace_remote.models.checkpoint import SPREADS, choose_device, choose_dtype, locate, quantization_config
from trace_remote.models.model import Model
from trace_remote.models.names import read_name
from trace_remote.models.standin import stand_in
from trace_remote.models.structure import read_structure
from trace_remote.windows import FIFTH, window_at

ROLES = ("embedding", "hidden", "attn", "mlp", "attn_projection", "mlp_projection", "head")
BYTES_PER_WEIGHT = {"nf4": 0.5625, "int8": 1}
EFFICIENCY = 0.7
"""The share of the matrix rate that a study sustains."""


@dataclass(frozen=True)
class Check:
    """What a study of a model would take, as `check` estimates it.

    Attributes:
        name: The model's name on the Hub, or its folder.
        parameters: The number of its parameters.
        layers: The number of its transformer blocks.
        modules: The module that was found for each role, such as "mlp", with * in place of the layer's number.
        path: The way in which its patched runs would be computed: see `Model`.
        reason: Why that way is not the fastest one, "packed"; empty if it is.
        device: Where the model would run.
        precision: The dtype or the quantisation of its weights.
        weight_bytes: The memory that its weights would take.
        working_bytes: The memory that a study needs besides the weights.
        free_bytes: The memory that is free on the device now.
        facts: The number of facts that `seconds` is for.
        seconds: The time for a study with default settings, on facts of ten tokens.

    Examples:
        >>> found = tr.check("distilbert/distilgpt2", n=10)
        >>> found.layers, found.modules["mlp"]
        (6, 'transformer.h.*.mlp')
    """

    name: str
    parameters: int
    layers: int
    modules: dict[str, str]
    path: str
    reason: str
    device: str
    precision: str
    weight_bytes: float
    working_bytes: float
    free_bytes: float
    facts: int
    seconds: float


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
    """Find out whether a model can be traced, and what a study would cost, without downloading its weights.

    The model's first blocks are built with random weights and put through the same trials as in `load`.

    Args:
        name: A name on the Hugging Face Hub, or a folder. It may end in "@REVISION" or "+chat", as for `load`. For an
            adapter, its base model is checked.
        n: The number of facts for which to estimate the time.
        revision: A branch, tag or commit on the Hub.
        dtype: "float32", "bfloat16" or "float16". The default is that of `load`.
        device_map: The device to estimate for, such as "cpu" or "cuda:0". The default is one GPU if there is one.
        quantize: "nf4" or "int8", to estimate the memory of quantised weights.
        bos: Force the beginning-of-sequence token on or off. The default is the tokenizer's.
        modules: The paths of any modules that are not found unaided, as in `load`.
        trust_remote_code: Allow the checkpoint's own Python code to run.

    Returns:
        The modules that were found, and the estimates of memory and time.

    Raises:
        TraceError: If the model can't be traced. The message says why.

    Examples:
        >>> tr.check("distilbert/distilgpt2").path
        'packed'
    """
    named = read_name(name, revision=revision, bos=bos)
    checkpoint, adapter, _, _ = locate(named, None, trust_remote_code)
    skeleton = checkpoint.skeleton()
    device = choose_device(device_map if isinstance(device_map, str) and device_map not in SPREADS else None)
    precision = choose_dtype(dtype, device, checkpoint.config())
    if quantize:
        quantization_config(quantize, precision)
    trial = stand_in(skeleton, modules or {}, trust_remote_code)
    tokenizer = (adapter and adapter.tokenizer()) or checkpoint.tokenizer()
    model = load(trial, tokenizer=tokenizer, name=named.label, bos=bos, chat=named.chat, modules=modules)

    blocks = [skeleton.get_submodule(path) for path in read_structure(skeleton, modules or {})["blocks"]]
    in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    dtype_name = str(precision).removeprefix("torch.")
    with (device == "cpu" and faster_products()) or nullcontext():
        rate = matrix_rate(device, dtype_name)
    head = model.layout["width"] * model.layout["vocabulary"]
    flops = _study_flops(len(blocks), sum(map(_active, blocks)) / len(blocks), head, model)
    roles = ROLES if model.layout["is_standard"] else ("embedding", "hidden", *model.terms, "head")
    return Check(
        name=named.label,
        parameters=parameters,
        layers=len(blocks),
        modules={role: _pattern(model.layout[role]) for role in roles},  # type: ignore[literal-required]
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


def _study_flops(layers: int, block: float, head: int, model: Model) -> float:
    """For one fact of ten tokens whose subject is the first three, with the default settings."""
    above = layers * (layers - 1) / 2
    windows = sum(layers - window_at(layer, FIFTH, layers)[0] for layer in range(layers))
    # For one token, the blocks that restoration runs and its branches; then the same for the other experiments.
    restored, branches = above + len(model.terms) * windows, (1 + len(model.terms)) * layers
    at_subject, more = (9 * above + 15 * layers, 9 * layers + 23) if model.has_attention_and_mlp else (0, 0)
    if model.path.startswith("packed"):
        tokens = 0.8 * (55 * restored + 8 * at_subject)
    elif model.path == "plain":
        tokens = 100 * restored + 10 * at_subject
    else:
        tokens = 10 * layers * (10 * branches + more)
    return 10 * 2 * (tokens * block + (10 * branches + more) * head)
