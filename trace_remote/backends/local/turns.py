"""Calls take turns, and each runs under PyTorch's plain settings whatever its caller has chosen."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from trace_remote import process

LOCK = threading.RLock()
"""One for all models: two can share modules, and the settings below belong to the whole process."""


@contextmanager
def turn() -> Iterator[None]:
    with LOCK, process.tuned(), torch.inference_mode(False), ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        for products in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if products.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        yield
