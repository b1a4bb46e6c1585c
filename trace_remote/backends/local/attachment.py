"""nnsight's hold on a model in memory, which lasts only as long as a job and only for the job's thread."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import nnsight
import torch
from torch import nn

_NNSIGHT_STATE = "__nnsight__"


class _Envoy(nnsight.NNsight):
    """Not TransformersModel: its pipeline would move the caller's model and change their tokenizer's padding."""

    @property
    def device(self) -> torch.device | None:
        """Where nnsight puts the inputs. Offloaded weights have no device, and accelerate moves their inputs itself."""
        device = super().device
        return None if device.type == "meta" else device


class Attachment:
    """For one tree of modules.

    With `around_hooks`, a module's hooks count as a part of it: traces read and write what they give, and a module that
    is skipped runs none. Otherwise hooks would act on patches, and a second time on recorded states.
    """

    def __init__(self, root: nn.Module, around_hooks: bool) -> None:
        self._slot = "_call_impl" if around_hooks else "forward"
        self._thread: int | None = None
        self._inside: Mapping[nn.Module, Callable] = {}
        modules = list(root.modules())
        with _restored(modules, ("forward", _NNSIGHT_STATE, "_hf_hook")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*has a submodule named")  # `module_at` sees to those
            for module in modules if around_hooks else ():
                vars(module).pop(_NNSIGHT_STATE, None)
                vars(module).pop("_hf_hook", None)
                vars(module)["forward"] = MethodType(type(module)._call_impl, module)
            self.envoy = _Envoy(root)
            self._traced = {module: module.forward for module in modules}
        self._switches = {module: self._switch(module, getattr(module, self._slot)) for module in modules}

    def _switch(self, module: nn.Module, own: Callable) -> Callable:
        @functools.wraps(own)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (self._inside[module] if threading.get_ident() == self._thread else own)(*args, **kwargs)

        return call

    @contextmanager
    def attached(self, fused: Mapping[nn.Module, Callable]) -> Iterator[None]:
        """`fused` are run in the place of those modules."""
        with _restored(self._switches, (self._slot,)):
            self._thread, self._inside = threading.get_ident(), {**self._traced, **fused}
            for module, switch in self._switches.items():
                vars(module)[self._slot] = switch
            yield


@contextmanager
def _restored(modules: Iterable[nn.Module], names: tuple[str, ...]) -> Iterator[None]:
    before = [(vars(module), name, vars(module).get(name)) for module in modules for name in names]
    try:
        yield
    finally:
        for attributes, name, value in before:
            if value is None:
                attributes.pop(name, None)
            else:
                attributes[name] = value
