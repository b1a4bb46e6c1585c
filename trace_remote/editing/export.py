"""Save an edited model as an ordinary checkpoint, and make sure that it answers as the model does."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.backends.local.overlay import Overlay
from trace_remote.engine.matrices import is_writable
from trace_remote.errors import TraceError, first_line
from trace_remote.models import adapters
from trace_remote.models.state import evaluating, witness_log_p
from trace_remote.quiet import quiet_transformers
from trace_remote.witness import Witness
from trace_remote.writing import replacing

if TYPE_CHECKING:
    from trace_remote.models.model import Model


def require_exportable(model: Model) -> None:
    if not all(is_writable(adapters.base_layer(module)) for module in model.projections().values()):
        raise TraceError(
            f"{model.base_name} is quantised, offloaded or remote, so an edit is not in its weights: to export, "
            "load it whole, as with device_map='cpu'."
        )
    if state := model.identity().get("state"):
        raise TraceError(
            f"A checkpoint holds only weights, and would lose what has been done to {model.name} ({state}): undo "
            "that, or export from a newly loaded model."
        )


def export(model: Model, folder: Path) -> None:
    """With the edits and adapters in force."""
    require_exportable(model)
    plain = model.root
    if adapters.adapter_layers(plain):
        with model.changed(None):
            plain = adapters.merged(plain)
        Overlay(plain).set(model.changes)
    with replacing(folder.resolve()) as scratch, quiet_transformers():
        try:
            plain.save_pretrained(scratch)
            model.tokenizer.save_pretrained(scratch)
        except ValueError as error:
            raise TraceError(f"transformers won't save {model.name} ({' '.join(str(error).split())[:300]})") from error
        except Exception as error:  # safetensors and tokenizers each have their own word for a full disk
            raise OSError(first_line(error)) from error
        _require_same(model, type(plain), scratch)


def _require_same(model: Model, kind: Any, folder: Path) -> None:
    assert model.witness is not None
    ids = model.tokens.witness_text
    options = {"dtype": model.root.dtype, "attn_implementation": "eager" if "attention" in model.identity() else None}
    with torch.random.fork_rng(devices=[]), evaluating(model.hf):
        saved = witness_log_p(kind.from_pretrained(folder, **options), ids, ids)
        live = witness_log_p(model.root, ids, ids)
    if not Witness(live.flatten().tolist(), 5 * model.witness.rounding).agrees_with(saved.flatten().tolist()):
        raise TraceError(
            f"A checkpoint of {model.name} would answer differently, since the model in memory is not what its weights "
            "and config make: export from a newly loaded model."
        )
