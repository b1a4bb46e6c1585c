"""Code that a user has put into a model: hooks, replaced `forward`s and modules of their own.

No trial on a short text can show what such code does to another, so it is known by its text and the values it reads.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from trace_remote.models.identity import PLAIN, tensor_sums

_LIBRARIES = {"transformers", "accelerate", "bitsandbytes", "compressed_tensors", "peft", "trace_remote"}
_HOOKS = {"_forward_pre_hooks": "pre-hook", "_forward_hooks": "hook"}
DEPTH = 6
_MODULE_INTERNALS = {*vars(nn.Module()), "forward", "_hf_hook", "__nnsight__"}
MOST_ITEMS = 1000


def foreign_code(hf: nn.Module, root: nn.Module) -> dict[str, Any]:
    """Each piece with its module, by a description of its place.

    `root` is the transformers model inside `hf`, or `hf` itself.
    """
    found: dict[str, Any] = {}
    for name, kind in _HOOKS.items():
        found |= _numbered(f"global {kind}", getattr(torch_module, f"_global{name}"), None)
    paths = dict.fromkeys(hf.modules(), "") | {module: path for path, module in root.named_modules()}
    is_stock: Callable[[Any], bool] = functools.cache(lambda kind: _is_installed(kind.forward, type(root)))
    for module, path in paths.items():
        place = path or "the model"
        for name, kind in _HOOKS.items():
            if hooks := vars(module)[name]:
                found |= _numbered(f"{kind} on {place}", hooks, module)
        if _has_foreign_forward(module) or not is_stock(type(module)):
            found[f"own forward in {place}"] = {"code": _inner_forward(module), "module": module}
    return found


def _numbered(place: str, hooks: Mapping[int, Callable], module: nn.Module | None) -> dict[str, Any]:
    foreign = [hook for hook in hooks.values() if _package(hook) not in _LIBRARIES]
    return {
        place + f" ({index + 1})" * bool(index): {"code": hook, "module": module} for index, hook in enumerate(foreign)
    }


def _inner_forward(module: nn.Module) -> Callable:
    """The module's `forward`, or the one under the wrapper of a user's own nnsight model."""
    return module.forward.state.body if _package(module.forward) == "nnsight" else module.forward  # type: ignore[attr-defined]


def _has_foreign_forward(module: nn.Module) -> bool:
    if "forward" not in vars(module):
        return False
    forward = _inner_forward(module)
    if getattr(forward, "__func__", forward) is type(module).forward:  # a replacement that has been put back
        return getattr(forward, "__self__", module) is not module
    return _package(forward) not in {*_LIBRARIES, "torch"}


def _package(code: Any) -> str:
    """Where it was written. `functools.wraps` copies `__module__`, so that does not tell."""
    while isinstance(code, functools.partial) or inspect.ismethod(code):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    home = code.__globals__.get("__name__", "") if inspect.isfunction(code) else type(code).__module__
    return home.partition(".")[0]


def _is_installed(forward: Any, model_class: type) -> bool:
    """Whether a class's `forward` comes from a library, or from where the model's own class does."""
    own = {*_LIBRARIES, "torch", "transformers_modules", model_class.__module__.partition(".")[0]}
    return _package(forward) in own or "-packages" in getattr(getattr(forward, "__code__", None), "co_filename", "")


@contextmanager
def suspended(root: nn.Module) -> Iterator[None]:
    """The model without its hooks and replaced `forward`s."""
    with ExitStack() as stack:
        for module in root.modules():
            attributes = vars(module)
            for name in _HOOKS:
                stack.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = {key: hook for key, hook in attributes[name].items() if _package(hook) in _LIBRARIES}
            if _has_foreign_forward(module):
                stack.callback(attributes.__setitem__, "forward", attributes.pop("forward"))
        yield


def values_read(code: Mapping[str, Any], hf: nn.Module | None = None) -> dict[str, str]:
    """A checksum of each piece of this code, and of each value that it can reach in a few steps."""
    known: dict[int, Any] = {id(tensor): tensor for tensor in hf.parameters()} if hf else {}
    return {path: digest for place, piece in code.items() for path, digest in _walk(piece, place, DEPTH, known)}


def _walk(value: Any, path: str, depth: int, known: dict[int, Any]) -> Iterator[tuple[str, str]]:
    if isinstance(value, (*PLAIN, slice, range, Enum)):
        yield path, _digest(repr(value).encode())
    elif isinstance(value, torch.Tensor) and id(value) not in known and not value.is_meta:
        yield path, _digest(tensor_sums(value.to_dense()))
    elif isinstance(value, np.ndarray | np.generic):
        yield path, _digest(repr(value.tolist()).encode())
    elif isinstance(value, CodeType):
        constants = [digest for _, digest in _walk(value.co_consts, "", DEPTH, known)]
        yield path, _digest(value.co_code + repr([value.co_names, constants]).encode())
    elif not depth:
        return
    elif isinstance(value, list | tuple | set | frozenset | deque):
        # As one value, so that a list which a hook appends to is seen to change.
        items = itertools.islice(value, MOST_ITEMS)
        digests = [digest for item in items for _, digest in _walk(item, "", depth - 1, known)]
        ordered = sorted(digests) if isinstance(value, set | frozenset) else digests
        yield path, _digest(repr([len(value), ordered]).encode())
    elif id(value) not in known:
        known[id(value)] = value  # read once, and kept so that its id stays its own
        for index, (name, part) in enumerate(itertools.islice(_parts(value).items(), MOST_ITEMS)):
            yield from _walk(part, f"{path}/{name if isinstance(name, (*PLAIN, tuple)) else index}", depth - 1, known)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {**_parts(value.__self__), **_parts(value.__func__)}
    if is_dataclass(value) and not isinstance(value, type) and _package(value) == "trace_remote":
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, type):
        return {
            name: part
            for kind in reversed(value.__mro__)
            if _is_users(kind)
            for name, part in vars(kind).items()
            if name == "__call__" or name[:2] != "__"
        }
    if inspect.isfunction(value):
        return _parts_of_function(value) if _package(value) not in {*_LIBRARIES, "torch"} else {}
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        attributes = {name: part for name, part in attributes.items() if name not in _MODULE_INTERNALS}
        attributes |= dict(value.named_parameters()) | dict(value.named_buffers())
    elif isinstance(value, ModuleType) or _package(value) in {*_LIBRARIES, "nnsight"}:
        return {}
    of_class = _parts(type(value))
    slots = {name: getattr(value, name, None) for name, part in of_class.items() if inspect.ismemberdescriptor(part)}
    return {**of_class, **slots, **attributes}


def _is_users(definition: Any) -> bool:
    """Whether a class or a Python module is neither an installed library's nor Python's own."""
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(definition.__module__)
    package = getattr(module, "__name__", "").partition(".")[0]
    return package not in {*_LIBRARIES, *sys.stdlib_module_names} and "-packages" not in (
        getattr(module, "__file__", "") or ""
    )


def _parts_of_function(function: Any) -> dict[str, Any]:
    names = _names(function.__code__)
    variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    for name, module in variables.items():
        if isinstance(module, ModuleType) and _is_users(module):
            variables[name] = {attribute: vars(module)[attribute] for attribute in names if attribute in vars(module)}
    defaults = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    return {"code": function.__code__, **defaults, **variables}


def _names(code: CodeType) -> list[str]:
    """Those that it uses, or that a function inside it does."""
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
