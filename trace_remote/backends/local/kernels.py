"""Faster kernels for the same arithmetic, in force only while a job runs: fused modules, and `products.py`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trace_remote.backends.local.attachment import Attachment
from trace_remote.backends.local.cpu.products import FasterProducts, faster_products, is_cpu_float, repack
from trace_remote.backends.local.cpu.widening import widened
from trace_remote.engine.matrices import is_transposed

REPACKED_BYTES = 512 * 2**20
"""Weights laid out for oneDNN are copies, so only this many are kept."""

_TANH_GELU = ("gelu", "tanh")
_ACTIVATIONS = {
    "NewGELUActivation": _TANH_GELU,
    "GELUTanh": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "GELUActivation": ("gelu", "none"),
    "SiLUActivation": ("swish", ""),
    "SiLU": ("swish", ""),
}


class Kernels:
    """The faster kernels of one model, for as long as it stays as it is."""

    def __init__(self, attachment: Attachment) -> None:
        """Until `speed_up`, only those of `widening.py`, without which even verifying a model is slow."""
        self._attachment = attachment
        self._products: FasterProducts | None = None
        self._forwards: dict[nn.Module, Callable] = {}

    def speed_up(self, hf: nn.Module, sites: Collection[str]) -> None:
        """`sites` are the modules that traces intervene on, which must keep the `forward` that nnsight gave them."""
        if _is_stock():
            return
        for path, module in hf.named_modules():
            if path not in sites and not is_hooked(module) and (forward := _fused(module)):
                self._forwards[module] = forward
        if not any(is_cpu_float(weight) and weight.ndim == 2 for weight in hf.parameters()):
            return
        self._products = faster_products()
        if self._products:
            self._prepare_products(hf, self._products)

    def _prepare_products(self, hf: nn.Module, products: FasterProducts) -> None:
        linears = [module for module in hf.modules() if _matrix(module) is not None]
        products.frozen = {id(module.weight) for module in linears}
        room = REPACKED_BYTES
        # Late layers run most often.
        for module in reversed(linears):
            matrix: Any = _matrix(module)
            if matrix.nbytes <= room:
                room -= matrix.nbytes
                products.repacked[id(module.weight)] = repack(matrix)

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
            if not _is_stock():
                stack.enter_context(widened(self._attachment.envoy._module))
            stack.enter_context(self._attachment.attached(self._forwards))
            yield


def _is_stock() -> bool:
    return os.environ.get("TRACE_REMOTE_KERNELS") == "stock"


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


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
    if not is_cpu_float(weight):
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
        if not is_hooked(feeder) and not is_hooked(activation)
    }, logits
