"""Faster kernels for the same arithmetic, in force only while a job runs.

On some processors oneDNN multiplies float32 matrices twice as fast as the BLAS that PyTorch calls by default. A
quick measurement decides. `TRACE_REMOTE_KERNELS=onednn` overrules it, and `=stock` leaves every kernel as it is.
"""

from __future__ import annotations

import functools
import inspect
import os
import timeit
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trace_remote.errors import TraceError
from trace_remote.models.matrices import is_transposed

REPACKED_BYTES = 512 * 2**20
"""Weights laid out for oneDNN are copies, so only this many are kept."""
DESCENT_BYTES = 2**31
"""And up to this many more for gradient descent, whose small passes gain most from that."""

# oneDNN and PyTorch each keep a kernel of 0.6 MB for the last 1,024 shapes, and packed rows have ever new ones.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "96")

_NO_ACTIVATION = ("none", "")
_TANH_GELU = ("gelu", "tanh")
_ACTIVATIONS = {
    "NewGELUActivation": _TANH_GELU,
    "GELUTanh": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "GELUActivation": ("gelu", "none"),
    "SiLUActivation": ("swish", ""),
    "SiLU": ("swish", ""),
}


def _onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: tuple[str, str] = _NO_ACTIVATION
) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation[0], [], activation[1])


def _activate(x: torch.Tensor, activation: tuple[str, str]) -> torch.Tensor:
    if activation[0] == "gelu":
        return functional.gelu(x, approximate=activation[1])
    return functional.silu(x) if activation[0] == "swish" else x


def _repack(matrix: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.data, 1024)


class _FrozenLinear(torch.autograd.Function):
    """A linear layer whose input alone has a gradient, which is one more product with the same matrix."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, matrix: torch.Tensor, bias: Any, transposed: Callable) -> torch.Tensor:
        context.transposed = transposed
        return _onednn_linear(x, matrix, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _onednn_linear(gradient, context.transposed(), None), None, None, None


@functools.cache
def _onednn_wins() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    x, weight = torch.ones(512, 768), torch.ones(1536, 768)

    def seconds(product: Callable) -> float:
        return min(timeit.repeat(lambda: product(x, weight, None), number=1, repeat=6))

    return seconds(_onednn_linear) < 0.9 * seconds(functional.linear)


def matrix_kernels() -> str:
    """Which kernels multiply float32 matrices on this CPU: "onednn", "blas", or "stock" with no fusing either."""
    choice = os.environ.get("TRACE_REMOTE_KERNELS") or ("onednn" if _onednn_wins() else "blas")
    if choice not in ("onednn", "blas", "stock"):
        raise TraceError(f"TRACE_REMOTE_KERNELS is {choice!r}: set it to onednn or stock, or unset it.")
    return choice


def _is_cpu_float(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32


class OneDnnProducts(TorchFunctionMode):
    """Send every float32 linear layer on the CPU to oneDNN. No module is altered."""

    def __init__(self) -> None:
        super().__init__()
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
        if not (_is_cpu_float(x) and _is_cpu_float(weight) and x.ndim > 1 and x.numel()):
            return func(*args)
        key, activation = id(weight), self.activations.get(id(weight), _NO_ACTIVATION)
        matrix = weight.detach() if func is functional.linear else weight.detach().T
        if not torch.is_grad_enabled():
            return _onednn_linear(x, self.repacked.get(key, matrix), bias, activation)
        if weight.requires_grad and not isinstance(weight, nn.Parameter):  # what is being learnt
            return func(*args)
        forward = self._for_descent(self.repacked, key, matrix)
        transposed = functools.partial(self._for_descent, self._transposed, key, matrix.T)
        return _activate(_FrozenLinear.apply(x, forward, bias, transposed), activation)

    def _for_descent(self, repacked: dict[int, torch.Tensor], key: int, matrix: torch.Tensor) -> torch.Tensor:
        if key not in repacked and key in self.frozen and matrix.nbytes <= self._descent_room:
            self._descent_room -= matrix.nbytes
            repacked[key] = _repack(matrix)
        return repacked.get(key, matrix)


class Kernels:
    """The faster kernels of one model, for as long as its weights stay as they are."""

    def __init__(self, hf: nn.Module, sites: Collection[str]) -> None:
        """`sites` are the modules that traces intervene on, which must keep the `forward` that nnsight gave them."""
        self._products: OneDnnProducts | None = None
        self._forwards: dict[nn.Module, Callable] = {}
        if os.environ.get("TRACE_REMOTE_KERNELS") == "stock":
            return
        for path, module in hf.named_modules():
            if path not in sites and (forward := _fused(module)):
                self._forwards[module] = forward
        if not any(_is_cpu_float(weight) and weight.ndim == 2 for weight in hf.parameters()):
            return
        if matrix_kernels() == "onednn":
            self._products = OneDnnProducts()
            self._prepare_products(hf, self._products)

    def _prepare_products(self, hf: nn.Module, products: OneDnnProducts) -> None:
        linears = [module for module in hf.modules() if _matrix(module) is not None]
        products.frozen = {id(module.weight) for module in linears}
        room = REPACKED_BYTES
        # Late layers run most often.
        for module in reversed(linears):
            matrix: Any = _matrix(module)
            if matrix.nbytes <= room:
                room -= matrix.nbytes
                products.repacked[id(module.weight)] = _repack(matrix)

        ids = torch.arange(4)[None]
        feeders, expected = _activation_feeders(hf, linears, ids)
        unfused = dict(self._forwards)
        for activation, linear in feeders.items():
            products.activations[id(linear.weight)] = _ACTIVATIONS[type(activation).__name__]
            self._forwards[activation] = lambda x: x
        # Fusing is wrong if anything else reads the product, which only running the model can tell.
        with torch.no_grad(), self.applied():
            if not torch.allclose(hf(input_ids=ids, use_cache=False).logits, expected, rtol=1e-4, atol=1e-3):
                products.activations.clear()
                self._forwards = unfused

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            # cuDNN's attention compiles anew for every shape, and packed rows have many.
            stack.enter_context(
                sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
            )
            if self._products is not None:
                stack.enter_context(self._products)
            for module, forward in self._forwards.items():
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = forward
            yield


def _fused(module: nn.Module) -> Callable | None:
    """One kernel for what the module spells out in several."""
    if _ACTIVATIONS.get(type(module).__name__) == _TANH_GELU:
        return functools.partial(functional.gelu, approximate="tanh")
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if not (type(module).__name__.endswith("RMSNorm") and epsilon and weight is not None and weight.is_cuda):
        return None

    def rms_norm(x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.to(weight.device), weight.shape, weight, epsilon)

    # Some norms of that name add one to their weight, or take a gate.
    x = torch.linspace(-1, 2, weight.numel()).to(weight)[None]
    takes_one_input = len(inspect.signature(type(module).forward).parameters) == 2
    is_same = takes_one_input and torch.allclose(rms_norm(x), module(x), rtol=4 * torch.finfo(weight.dtype).eps)
    return rms_norm if is_same else None


def _matrix(module: nn.Module) -> torch.Tensor | None:
    """A plain linear layer's weight as (out, in)."""
    weight: Any = getattr(module, "weight", None)
    if not _is_cpu_float(weight):
        return None
    return weight if type(module) is nn.Linear else weight.T if is_transposed(module) else None


def _activation_feeders(
    hf: nn.Module, linears: list[nn.Module], ids: torch.Tensor
) -> tuple[dict[nn.Module, nn.Module], torch.Tensor]:
    """For each activation that only ever gets one linear layer's output, that layer; and the model's logits."""
    outputs: dict[int, tuple[nn.Module, torch.Tensor]] = {}
    fed: dict[nn.Module, list[nn.Module | None]] = {}

    def note_output(module: nn.Module, _: Any, output: torch.Tensor) -> None:
        outputs[id(output)] = (module, output)  # the tensor is kept so that its id stays its own

    def note_input(module: nn.Module, args: tuple) -> None:
        fed.setdefault(module, []).append(outputs.get(id(args[0]), (None,))[0])

    with ExitStack() as stack, torch.no_grad():
        for module in linears:
            stack.enter_context(module.register_forward_hook(note_output))
        for module in hf.modules():
            if type(module).__name__ in _ACTIVATIONS:
                stack.enter_context(module.register_forward_pre_hook(note_input))
        logits = hf(input_ids=ids, use_cache=False).logits
    # An expert that this text was not routed to may share its activation with one that was.
    parents = {child: parent for parent in hf.modules() for child in parent.children()}
    return {
        activation: feeder
        for activation, (feeder, *others) in fed.items()
        if feeder is not None and not others and parents[feeder] is parents[activation]
    }, logits
