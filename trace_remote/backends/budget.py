"""Size the engine's passes to the processor's caches or to the GPU's free memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

CPU_WORKING_BYTES = 2**30
"""On a CPU more memory buys no speed."""
MOST_SERVER_BYTES = 2**32
"""A large model's allowance is shared out over its GPUs, and each pass has to fit in one."""


def server_gpu_bytes(weight_bytes: float) -> float:
    """What a job may take on NDIF, which by default allows a model 15% of its weights' size and 500 MiB."""
    return min(0.15 * weight_bytes + 500 * 2**20, MOST_SERVER_BYTES)


def free_gpu_bytes(gpu: torch.device) -> float:
    """What this process may still take there."""
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = min(free + torch.cuda.memory_reserved(gpu), total * torch.cuda.get_per_process_memory_fraction(gpu))
    return allowed - torch.cuda.memory_allocated(gpu)


def fit_budget(
    layout: Layout, free_bytes: float, large_passes: bool, halvings: int = 0, sandboxed: bool = False
) -> Budget:
    """`large_passes` is for a GPU, which small ones leave idle, and for weights that each pass must fetch.

    `halvings` is how often memory has run out.
    """
    state = layout["width"] * getattr(torch, layout["dtype"]).itemsize
    # A block holds some forty states' worth of values for each token; a base run keeps three for each layer,
    # and `run_job` allows for the rest.
    block = free_bytes * 0.4 / (40 * state)
    # An edit's backward pass takes over four times the base runs' share, which only a CPU's soft limit forgives.
    base = min(block, free_bytes * (0.16 if large_passes else 0.25) / (3 * len(layout["hidden"]) * state))
    head = free_bytes * 0.15 / (6 * layout["vocabulary"])
    if large_passes:
        most_recorded, most, most_scored = 131072, 131072, 8192
    elif sandboxed:
        most_recorded, most, most_scored = 1400, 1400, 150
    else:
        most_recorded, most, most_scored = 1400, 4200, 350
    # A sandbox copies every token in and out, context included, and narrowing the MLP takes two more copies.
    return {
        "base": int(min(base, most_recorded)) >> halvings,
        "block": int(min(block, most)) >> halvings,
        "head": (int(min(head, most_scored)) >> halvings) + 1,
        "moment_bytes": int(free_bytes * 0.6) >> halvings,
        "row": 128 if large_passes or sandboxed else 32,
        "narrow_below": 0.85 if sandboxed else 0.97,
        "narrow_attention": not (large_passes or sandboxed),
    }
