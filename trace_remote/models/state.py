"""All that decides what a model in memory computes, at one moment."""

from __future__ import annotations

import hashlib
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import nn

from trace_remote.errors import TraceError, first_line
from trace_remote.ids import content_id
from trace_remote.models import adapters
from trace_remote.models.checkpoint import NO_MPS, quantization_of
from trace_remote.models.foreign import foreign_code, values_read
from trace_remote.models.identity import PLAIN, adapter_fingerprint, fingerprint, tensor_sums
from trace_remote.models.tokens import Tokens
from trace_remote.witness import Witness

LONG_TOKENS = 128
_LONG_TEXT = " She moved to Paris, where she studied physics, married, and won two Nobel Prizes."
_BOOKKEEPING = ("training", "gradient_checkpointing", "name_or_path", "max_seq_len_cached", "vocab_size")


@dataclass(frozen=True)
class State:
    settings: dict[str, Any]
    """What can be named. A model as its checkpoint gives it has only weights, dtype and quantize."""
    witness: Witness
    """For all that can't."""
    foreign: list[str]
    """The places of a user's own code."""
    outline: list[Any]
    text: list[int]
    """That of the witness."""

    def is_like(self, other: State) -> bool:
        unmoved = self.witness.agrees_with(other.witness.log_p, other.witness.machine)
        return unmoved and (self.settings, self.outline) == (other.settings, other.outline)


class Observer:
    """Takes the state of one model, again and again."""

    def __init__(self, hf: Any, tokens: Tokens) -> None:
        self._root, self.ids = adapters.unwrapped(hf), tokens.witness_text
        # A user's code may act only at some position, so it is tried on more of them.
        self._long_text = (self.ids + tokens.plain(_LONG_TEXT) * LONG_TOKENS)[: min(LONG_TOKENS, tokens.limit)]
        self._hf = hf._modules.get("_orig_mod", hf)
        self._repeats: dict[str, bool] = {}
        self._at_first: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()

    def log_p(self, ids: list[int]) -> torch.Tensor:
        """(position, token of the witness's text), from the model as its owner would call it."""
        return witness_log_p(self._hf, ids, self.ids)

    def outline(self) -> list[Any]:
        """As much of the state as can be had without a forward pass, or reading the weights."""
        modules = {(id(module), id(vars(module).get("forward"))) for module in self._root.modules()}
        weights = {
            (id(weight), weight._version, weight.device, weight.dtype)
            for weight in self._root.parameters()
            if type(weight) is nn.Parameter and not (weight.is_meta or weight.is_inference())
        }
        return [modules, weights, adapters.active_names(self._root), list(foreign_code(self._hf, self._root))]

    def state(self) -> State:
        if any(weight.device.type == "mps" for weight in self._root.parameters()):
            raise TraceError(NO_MPS)
        adapters.require_traceable(self._hf)
        code = foreign_code(self._hf, self._root)
        text = self._long_text if code else self.ids
        try:
            log_p = self.log_p(text)  # first, since a forward pass can merge, unmerge or repack weights
        except Exception as error:  # whatever a model, or a hook in it, raises
            where = f" Check its {next(iter(code))}." if code else ""
            raise TraceError(
                f"The model fails on a text of {len(text)} tokens ({first_line(error)}).{where}"
            ) from error
        dtype, quantize = str(self._root.dtype).removeprefix("torch."), quantization_of(self._root)
        machine = _machine(self._root)
        if machine not in self._repeats:
            self._repeats[machine] = (dtype == "float32" and quantize == "none") or self.log_p(text).equal(log_p)
        # Quantised products are rounded to half precision.
        rounded_to = "float16" if quantize != "none" and dtype == "float32" else dtype
        witness = Witness.of(log_p.flatten().tolist(), rounded_to, machine * self._repeats[machine])
        read = values_read(code, self._hf)
        if code:
            if not witness.agrees_with(self.log_p(text).flatten().tolist()):
                raise TraceError(
                    f"The model answers one text differently each time, so no result of it would hold: make its "
                    f"{next(iter(code))} repeatable, or remove it."
                )
            # What a pass itself changes is a hook's record or counter, and no setting.
            again = values_read(code, self._hf)
            read = {path: digest for path, digest in read.items() if again.get(path) == digest}
        changed = self._changed_attributes()
        optional = {
            "adapter": adapter_fingerprint(self._root),
            "attention": _unusual_attention(self._root),
            "state": _summary([*code, *changed], [read, changed]),
        }
        settings = {"weights": fingerprint(self._root), "dtype": dtype, "quantize": quantize}
        settings |= {name: value for name, value in optional.items() if value}
        return State(settings, witness, list(code), self.outline(), text)

    def _changed_attributes(self) -> dict[str, Any]:
        """The modules' plain attributes, unsaved buffers and kinds of children that are not as they were first seen."""
        changed: dict[str, str] = {}
        added = adapters.added_modules(self._root)
        for path, module in self._root.named_modules():
            if module not in added:
                now = {name: own for name, own in vars(module).items() if isinstance(own, PLAIN) and name[0] != "_"}
                now |= {name: type(adapters.base_layer(child)).__name__ for name, child in module.named_children()}
                # A buffer's name holds its dtype, so that a cast of the model changes none.
                unsaved = ((name, module._buffers.get(name)) for name in module._non_persistent_buffers_set)
                now |= {
                    f"{name} ({buffer.dtype})": hashlib.sha256(tensor_sums(buffer)).hexdigest()
                    for name, buffer in unsaved
                    if buffer is not None and not buffer.is_meta
                }
                first = self._at_first.setdefault(module, {})
                changed |= {
                    adapters.plain_name(f"{path}.{name}".lstrip(".")): repr(value)
                    for name, value in now.items()
                    if name not in _BOOKKEEPING and repr(first.setdefault(name, value)) != repr(value)
                }
        return changed


@contextmanager
def evaluating(hf: nn.Module) -> Iterator[None]:
    """No dropout, whatever mode the caller keeps the model in; and no 4-bit weight is repacked.

    On some processors bitsandbytes would repack them for good, for a product that has no gradient.
    """
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="bitsandbytes")  # older releases announce every cast
        for module in hf.modules():
            for flag in ("training", "support_avx512bf16_for_cpu"):
                if vars(module).get(flag):
                    stack.callback(vars(module).__setitem__, flag, True)
                    vars(module)[flag] = False
        yield


def witness_log_p(hf: Any, ids: list[int], scored: list[int]) -> torch.Tensor:
    """(position, scored token)"""
    device = next((weight.device for weight in hf.parameters() if not weight.is_meta), "cpu")
    with torch.no_grad():
        logits = hf(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0]
    return logits.float().log_softmax(1)[:, scored].nan_to_num(nan=1.0, neginf=-1e4).cpu()


def _machine(root: Any) -> str:
    devices = sorted({weight.device for weight in root.parameters()}, key=str)
    names = [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type for device in devices]
    parts = [platform.node(), names, torch.get_num_threads(), torch.__version__, transformers.__version__, root.dtype]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _unusual_attention(root: Any) -> str:
    """Implementations differ by more than rounding: some leave out Gemma 2's cap on attention's scores."""
    chosen = root.config.get_text_config()._attn_implementation
    return "" if chosen in (None, "sdpa" if getattr(root, "_supports_sdpa", False) else "eager") else chosen


def _summary(places: list[str], content: Any) -> str:
    if not places:
        return ""
    digest = content_id([places, content], 8, sort_keys=True)
    return places[0] + f" and {len(places) - 1} more" * (len(places) > 1) + f" #{digest}"
