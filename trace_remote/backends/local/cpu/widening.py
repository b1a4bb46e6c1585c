"""Matrix products in int8, or in a half precision that the CPU has no instructions for, are fastest in float32.

PyTorch's own are several times slower, and those of a backward pass dozens of times. They sum in float32 too, so
widening the factors and rounding the result changes only the order of the sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")}
_HAS_INSTRUCTIONS = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}


@contextmanager
def widened(hf: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for dtype in filter(_is_slow, {weight.dtype for weight in hf.parameters() if weight.is_cpu}):
            stack.enter_context(_WidenedProducts(dtype))
        for module in hf.modules():
            # Only in training mode does bitsandbytes unpack the weights for one plain product.
            if type(module).__name__ == "Linear8bitLt" and module.weight.is_cpu:
                stack.callback(module.train, module.training)
                module.train()
        yield


def _is_slow(dtype: torch.dtype) -> bool:
    if dtype not in _HAS_INSTRUCTIONS:
        return False
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, _HAS_INSTRUCTIONS[dtype])())


class _WidenedProducts(TorchDispatchMode):
    """It acts below autograd, so it reaches backward passes, and these keep no float32 copy of any weight."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != self._dtype or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        return func(*(factor.float() for factor in args), **(kwargs or {})).to(self._dtype)
