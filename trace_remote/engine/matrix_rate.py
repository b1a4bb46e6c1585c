"""How fast a device multiplies matrices."""

from __future__ import annotations

import time

import torch


def matrix_rate(device: str, dtype: str, gpu_size: int = 8192) -> float:
    """FLOP/s of a large linear layer, at its best in a few tries."""
    size = 1024 if device == "cpu" else gpu_size
    draws = torch.Generator(device).manual_seed(0)
    x, weight = torch.randn(2, size, size, generator=draws, device=device, dtype=getattr(torch, dtype))
    best = float("inf")
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(1 if device == "cpu" else 8):
            product = torch.nn.functional.linear(x, weight)
        product[0, 0].item()  # waits for a GPU
        best = min(best, (time.perf_counter() - started) / (1 if device == "cpu" else 8))
    return 2 * size**3 / best
