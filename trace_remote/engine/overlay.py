"""Put changes on a model in memory without writing to its weights, so that taking them off is exact."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trace_remote.engine.changes import Change, Changes, changed, product
from trace_remote.models.matrices import is_transposed, is_writable


class Overlay:
    def __init__(self, hf: nn.Module) -> None:
        self._hf = hf
        self._weights: dict[Any, tuple[nn.Parameter, nn.Parameter]] = {}
        """By module: its own weight, and the changed copy that stands in for it."""
        self._hooks: list[Any] = []
        self._tracing = False
        self.unmerged: Changes = {}
        """The changes to quantised or offloaded matrices, which are made on activations."""

    def set(self, changes: Changes) -> None:
        """Have these changes in force, and no others."""
        self._swap(changed=False)
        for hook in self._hooks:
            hook.remove()
        self._weights, self._hooks, self.unmerged = {}, [], {}
        for path, change in changes.items():
            module: Any = self._hf.get_submodule(path)
            if is_writable(module):
                self._weights[module] = (module.weight, _merged(module, change))
            else:
                self.unmerged[path] = change
                self._hooks.append(module.register_forward_hook(self._hook(change)))
        self._swap(changed=True)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Show the model's own weights."""
        self._swap(changed=False)
        try:
            yield
        finally:
            self._swap(changed=True)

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
            # The model may have been moved or cast meanwhile.
            weights[changed].data = weights[changed].data.to(module.weight)
            module.weight = weights[changed]

    def _hook(self, change: Change) -> Any:
        return lambda _, inputs, output: output if self._tracing else changed(output, inputs[0], change)


def _merged(module: Any, change: Change) -> nn.Parameter:
    weight = module.weight
    difference = product(tuple(factor.to(weight.device) for factor in change))
    with torch.no_grad():
        merged = weight + (difference.T if is_transposed(module) else difference)
    return nn.Parameter(merged.to(weight.dtype).contiguous(), weight.requires_grad)
