"""Put changes on a model in memory without writing to its weights, so that taking them off is exact."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trace_remote.engine.changes import Change, Changes, changed, product
from trace_remote.engine.matrices import is_transposed, is_writable
from trace_remote.errors import TraceError
from trace_remote.models.identity import tensor_sums


class Overlay:
    def __init__(self, hf: nn.Module) -> None:
        self._hf = hf
        self._weights: dict[Any, tuple[nn.Parameter, nn.Parameter]] = {}
        """By module: its own weight, and the changed copy that stands in for it."""
        self._changes: Changes = {}
        self._modules: dict[str, Any] = {}
        self._hooks: list[Any] = []
        self._tracing = False

    @property
    def unmerged(self) -> Changes:
        """The changes to quantised, offloaded or adapted matrices, which are made on activations."""
        return {path: change for path, change in self._changes.items() if self._modules[path] not in self._weights}

    def set(self, changes: Changes) -> None:
        """Have these changes in force, and no others."""
        modules: dict[str, Any] = {path: self._hf.get_submodule(path) for path in changes}
        self._install({}, {}, {})
        weights = {
            module: (module.weight, _merged(module, module.weight, changes[path]))
            for path, module in modules.items()
            if is_writable(module)
        }
        self._install(changes, modules, weights)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards, the very matrices that stand in now do so again."""
        before = (self._changes, self._modules, self._weights)
        try:
            yield
        finally:
            self._install(*before)

    def _install(self, changes: Changes, modules: dict[str, nn.Module], weights: dict[Any, Any]) -> None:
        self._swap(changed=False)
        for hook in self._hooks:
            hook.remove()
        self._changes, self._modules, self._weights = changes, modules, weights
        self._hooks = [modules[path].register_forward_hook(self._hook(own)) for path, own in self.unmerged.items()]
        self._swap(changed=True)

    def overwritten(self) -> str:
        """A checksum of the changed matrices if somebody has written to them since; else empty."""
        digest, is_overwritten = hashlib.sha256(), False
        for path, module in self._modules.items():
            if self._hf.get_submodule(path) is not module:
                raise TraceError(
                    f"{path} was replaced or wrapped while an edit of it was applied: undo the edit, and "
                    "apply it again."
                )
            if module in self._weights:
                original = self._weights[module][0]
                now: Any = module.weight
                self._weights[module] = (original, now)
                sums = tensor_sums(now)
                digest.update(sums)
                # After a cast, it was merged in the original's earlier precision or in this one.
                merges = (
                    _merged(module, weight, self._changes[path]).to(now) for weight in (original, original.to(now))
                )
                if all(sums != tensor_sums(merge) for merge in merges):
                    is_overwritten = True
                elif original.dtype != now.dtype:
                    now.data = _merged(module, original.to(now), self._changes[path]).data
        return digest.hexdigest()[:8] if is_overwritten else ""

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Show the model's own weights."""
        with self.kept():
            self._install({}, {}, {})
            yield

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """A hook would act after a trace's patches, so a trace makes the unmerged changes itself."""
        self._tracing = True
        try:
            yield
        finally:
            self._tracing = False

    def _swap(self, changed: bool) -> None:
        for module, weights in self._weights.items():
            # The model may have been moved, cast or frozen meanwhile.
            weights[changed].data = weights[changed].data.to(module.weight)
            weights[changed].requires_grad = module.weight.requires_grad
            module.weight = weights[changed]

    def _hook(self, change: Change) -> Any:
        return lambda _, inputs, output: output if self._tracing else changed(output, inputs[0], change)


def _merged(module: Any, weight: torch.Tensor, change: Change) -> nn.Parameter:
    difference = product(tuple(factor.to(weight.device) for factor in change))
    with torch.no_grad():
        merged = weight + (difference.T if is_transposed(module) else difference)
    return nn.Parameter(merged.to(weight.dtype).contiguous(), weight.requires_grad)
