"""See where a language model recalls a fact, and edit it.

Names are imported when first used, so that reading results never waits for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trace_remote import process

if TYPE_CHECKING:
    from trace_remote import analysis, report
    from trace_remote.editing.edit import Edit, load_edit
    from trace_remote.editing.editor import Editor
    from trace_remote.engine.loading import load
    from trace_remote.engine.model import Model
    from trace_remote.engine.server import Server
    from trace_remote.errors import TraceError
    from trace_remote.experiments.edges import EdgeKnockout
    from trace_remote.experiments.experiment import Experiment
    from trace_remote.experiments.heads import HeadKnockout, HeadRestoration
    from trace_remote.experiments.knockout import Knockout
    from trace_remote.experiments.lens import Lens
    from trace_remote.experiments.noise import Noise
    from trace_remote.experiments.patching import Patch
    from trace_remote.experiments.restoration import Restoration
    from trace_remote.experiments.severing import Severing
    from trace_remote.experiments.variations import variations
    from trace_remote.facts.corpus import Corpus, read_corpus
    from trace_remote.facts.fact import Fact
    from trace_remote.facts.reading import read_edits, read_facts, read_paraphrases
    from trace_remote.facts.request import EditRequest, without_conflicts
    from trace_remote.runs.api import knockout, restore, run, sever
    from trace_remote.runs.check import Check, check
    from trace_remote.runs.closer import knockout_edges, knockout_heads, lens, patch, restore_heads
    from trace_remote.runs.edits import consistency, edit, evaluate
    from trace_remote.runs.known import known
    from trace_remote.runs.lazy import LazyModel
    from trace_remote.runs.own_answer import own_answer
    from trace_remote.runs.shared import known_to_all
    from trace_remote.runs.study import Shard, Study, study
    from trace_remote.store.catalog import Store, open_store
    from trace_remote.store.schema import join_models

_HOMES = {
    "editing.edit": ("Edit", "load_edit"),
    "editing.editor": ("Editor",),
    "engine.loading": ("load",),
    "engine.model": ("Model",),
    "engine.server": ("Server",),
    "errors": ("TraceError",),
    "experiments.edges": ("EdgeKnockout",),
    "experiments.experiment": ("Experiment",),
    "experiments.heads": ("HeadKnockout", "HeadRestoration"),
    "experiments.knockout": ("Knockout",),
    "experiments.lens": ("Lens",),
    "experiments.noise": ("Noise",),
    "experiments.patching": ("Patch",),
    "experiments.restoration": ("Restoration",),
    "experiments.severing": ("Severing",),
    "experiments.variations": ("variations",),
    "facts.corpus": ("Corpus", "read_corpus"),
    "facts.fact": ("Fact",),
    "facts.reading": ("read_edits", "read_facts", "read_paraphrases"),
    "facts.request": ("EditRequest", "without_conflicts"),
    "runs.api": ("knockout", "restore", "run", "sever"),
    "runs.check": ("Check", "check"),
    "runs.closer": ("knockout_edges", "knockout_heads", "lens", "patch", "restore_heads"),
    "runs.edits": ("consistency", "edit", "evaluate"),
    "runs.known": ("known",),
    "runs.own_answer": ("own_answer",),
    "runs.lazy": ("LazyModel",),
    "runs.shared": ("known_to_all",),
    "runs.study": ("Shard", "Study", "study"),
    "store.catalog": ("Store", "open_store"),
    "store.schema": ("join_models",),
}
__all__ = [
    "Check", "Corpus", "EdgeKnockout", "Edit", "EditRequest", "Editor", "Experiment", "Fact", "HeadKnockout",
    "HeadRestoration", "Knockout", "LazyModel", "Lens", "Model", "Noise", "Patch", "Restoration", "Server", "Severing",
    "Shard", "Store", "Study", "TraceError", "analysis", "check", "consistency", "edit", "evaluate", "join_models",
    "knockout", "knockout_edges", "knockout_heads", "known", "known_to_all", "lens", "load", "load_edit", "open_store",
    "own_answer", "patch", "read_corpus", "read_edits", "read_facts", "read_paraphrases", "report", "restore",
    "restore_heads", "run", "sever", "study", "variations", "without_conflicts",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    process.import_noisy_libraries()
    home = next((home for home, names in _HOMES.items() if name in names), name)
    with process.tuned():  # an import can make PyTorch's first tensor
        module = import_module(f"{__name__}.{home}")
    globals()[name] = module if home == name else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
