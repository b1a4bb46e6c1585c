"""Float32 matrix products on a CPU, through whichever library is faster here.

On some processors oneDNN is twice as fast as the BLAS that PyTorch calls by default. On others it wins only on
products of few rows, as in editing and generation. A quick measurement decides, unless `TRACE_REMOTE_KERNELS` is set.
"""

from __future__ import annotations

import functools
import math
import os
import timeit
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trace_remote.errors import TraceError

DESCENT_BYTES = 2**31
"""The most weights that are copied into oneDNN's layout for gradient descent, whose small passes gain most by it."""
ONEDNN_ROWS = {"onednn": math.inf, "mixed": 256, "blas": 0, "stock": 0}
"""For each choice of kernels, the most rows of a product that oneDNN takes. "stock" fuses nothing either."""

_NO_ACTIVATION = ("none", "")


def _onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: tuple[str, str] = _NO_ACTIVATION
) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation[0], [], activation[1])


def _blas_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: tuple[str, str]
) -> torch.Tensor:
    return _activate(functional.linear(x, weight, bias), activation)


def _activate(x: torch.Tensor, activation: tuple[str, str]) -> torch.Tensor:
    if activation[0] == "gelu":
        return functional.gelu(x, approximate=activation[1])
    return functional.silu(x) if activation[0] == "swish" else x


def repack(matrix: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.data, 1024)


class _FrozenLinear(torch.autograd.Function):
    """A linear layer whose input alone has a gradient, which is one more product with the same matrix."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, forward: Callable, backward: Callable) -> torch.Tensor:
        context.backward_product = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.backward_product(gradient), None, None


@functools.cache
def _measured_choice() -> str:
    if not torch.backends.mkldnn.is_available():
        return "blas"
    weight = torch.ones(1536, 768)

    def onednn_wins(rows: int, matrix: torch.Tensor) -> bool:
        x = torch.ones(rows, 768)
        ours, stock = (
            min(timeit.repeat(product, number=1, repeat=6))
            for product in (lambda: _onednn_linear(x, matrix, None), lambda: functional.linear(x, weight))
        )
        return ours < 0.9 * stock

    return "onednn" if onednn_wins(512, weight) else "mixed" if onednn_wins(32, repack(weight)) else "blas"


def matrix_kernels() -> str:
    """The choice in force: one of `ONEDNN_ROWS`."""
    choice = os.environ.get("TRACE_REMOTE_KERNELS") or _measured_choice()
    if choice not in ONEDNN_ROWS:
        raise TraceError(f"TRACE_REMOTE_KERNELS is {choice!r}: set it to one of {', '.join(ONEDNN_ROWS)}, or unset it.")
    return choice


def faster_products() -> FasterProducts | None:
    most_rows = ONEDNN_ROWS[matrix_kernels()]
    return FasterProducts(most_rows) if most_rows else None


def is_cpu_float(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32


class FasterProducts(TorchFunctionMode):
    """Send float32 linear layers on the CPU to oneDNN, up to that many rows. No module is altered."""

    def __init__(self, most_rows: float) -> None:
        super().__init__()
        self._most_rows = most_rows
        self.repacked: dict[int, torch.Tensor] = {}
        self.activations: dict[int, tuple[str, str]] = {}
        """By a weight's id: the activation to apply while its product is still in the cache."""
        self.frozen: set[int] = set()
        """The ids of the model's own matrices, which stay as they are."""
        self._transposed: dict[int, torch.Tensor] = {}
        self._descent_room = min(DESCENT_BYTES, psutil.virtual_memory().available // 4)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        elif func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's Conv1D
            bias, x, weight = args
        else:
            return func(*args, **(kwargs or {}))
        if not (is_cpu_float(x) and is_cpu_float(weight) and x.ndim > 1 and x.numel()):
            return func(*args)
        key, activation = id(weight), self.activations.get(id(weight), _NO_ACTIVATION)
        matrix = weight.detach() if func is functional.linear else weight.detach().T
        if not torch.is_grad_enabled():
            return self._multiply(x, matrix, self.repacked.get(key), bias, activation)
        if weight.requires_grad and not isinstance(weight, nn.Parameter):  # what is being learnt
            return func(*args)
        forward = functools.partial(self._descend, self.repacked, key, matrix, bias)
        backward = functools.partial(self._descend, self._transposed, key, matrix.T, None)
        return _activate(_FrozenLinear.apply(x, forward, backward), activation)

    def _multiply(
        self,
        x: torch.Tensor,
        matrix: torch.Tensor,
        repacked: torch.Tensor | None,
        bias: torch.Tensor | None,
        activation: tuple[str, str] = _NO_ACTIVATION,
    ) -> torch.Tensor:
        # Where oneDNN's lead is slim, reading a transposed matrix costs it more than that.
        suits = repacked is not None or matrix.is_contiguous() or self._most_rows == math.inf
        if suits and x.shape[:-1].numel() <= self._most_rows:
            return _onednn_linear(x, matrix if repacked is None else repacked, bias, activation)
        return _blas_linear(x, matrix, bias, activation)

    def _descend(
        self, repacked: dict[int, torch.Tensor], key: int, matrix: torch.Tensor, bias: Any, x: torch.Tensor
    ) -> torch.Tensor:
        if key not in repacked and key in self.frozen and matrix.nbytes <= self._descent_room:
            self._descent_room -= matrix.nbytes
            repacked[key] = repack(matrix)
        return self._multiply(x, matrix, repacked.get(key), bias)
