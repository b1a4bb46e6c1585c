"""A trained editor as an editing method, and as a file."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.editing.learned import files
from trace_remote.editing.learned.knowledge_editor import KnowledgeNetwork
from trace_remote.editing.learned.mend import MendNetwork
from trace_remote.editing.methods.method import Method
from trace_remote.editing.origin import Origin
from trace_remote.engine.changes import Changes, Site, combine
from trace_remote.engine.editing.gradients import read_gradients
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import continuation
from trace_remote.ids import content_id
from trace_remote.writing import require_writable

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.editing.context import EditContext
    from trace_remote.editing.learned.network import Design, Network
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

NETWORKS: dict[str, type[Network]] = {"mend": MendNetwork, "ke": KnowledgeNetwork}


def new_network(design: Design, seed: int = 0) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[design["method"]](design)


def editable_layers(model: Model) -> list[int]:
    return [layer for layer, name in enumerate(model.layout["mlp_projection"]) if name]


def request_mark(request: EditRequest) -> str:
    return content_id(request.prompt, 12)


@dataclass(frozen=True, eq=False, repr=False)
class Learnt:
    """What training made. In labels it shows as its checksum."""

    network: Network
    base: Origin
    training: dict[str, Any]
    seen: frozenset[str]
    """The marks of the requests that it was trained or validated on."""

    @cached_property
    def checksum(self) -> str:
        return files.checksum(self.network.state_dict(), json.dumps(self.network.design))[:8]

    def __repr__(self) -> str:
        return self.checksum


@dataclass(frozen=True, kw_only=True)
class TrainedEditor(Method):
    """MEND or KnowledgeEditor, trained for one model. Get one from `train_editor` or `load_editor`.

    It is a `Method`, so `edit` and `evaluate` take it as `method=`. Any other model than its own refuses it.

    Attributes:
        strength: A factor on its updates. A retry halves it.
        weights: What it has learnt. Results are labelled with the checksum of this.
        module, layer: Not to be set: it changes the MLPs' output matrices in the `layers` that it was trained for.

    Examples:
        >>> editor = tr.train_editor(model, "mend", steps=0, tokens=200)
        >>> editor.name, editor.layers, editor.base.name, editor.training["steps"]
        ('mend', [3, 4, 5], 'distilbert/distilgpt2', 0)
        >>> tr.TrainedEditor.check_destination("mend.safetensors")
        >>> tr.load_editor(editor.save("mend.safetensors")).label == editor.label
        True
    """

    weights: Learnt
    strength: float = 1.0

    depths = (1.0,)

    @property
    def label(self) -> str:
        """Its method and a checksum, as in "mend-3fa9c1d2"."""
        return f"{self.name}-{self.weights.checksum}"

    @property
    def layers(self) -> list[int]:
        """The layers that it edits."""
        return list(self.weights.network.design["layers"])

    @property
    def base(self) -> Origin:
        """The model that it was trained for: its `name`, `revision` and `dtype`."""
        return self.weights.base

    @property
    def training(self) -> dict[str, Any]:
        """The `settings`, `steps`, `seconds` and `cpu_seconds` of its training; each `validation`; the `kept_step`."""
        return self.weights.training

    def settings(self) -> dict[str, Any]:
        """Name the weights. See `Method.settings`."""
        return {"editor": self.weights.checksum}

    def sites(self, context: EditContext) -> list[Site]:
        """List its matrices, if the model is its own. See `Method.sites`."""
        model = context.model
        if ("editor fits", self.weights) not in model.memo:
            if difference := self.base.difference(Origin.of(model)):
                raise TraceError(
                    f"{self.label} was trained for {self.base.name}, and {model.base_name} is another model: "
                    f"{difference}. Load that model, or train an editor for this one."
                )
            model.memo["editor fits", self.weights] = True
        # Through `depths`, a layer that was left unset has become the last.
        if self.module != "mlp" or self.layer not in (None, editable_layers(model)[-1]):
            raise TraceError(f"{self.label} was trained for the MLPs of layers {self.layers}: give no layer or module.")
        return [(layer, "mlp") for layer in self.layers]

    def propose(self, context: EditContext, requests: Sequence[EditRequest]) -> Changes:
        """Turn each request's gradient into an update, and add those up. See `Method.propose`."""
        model, matrices = context.model, [context.matrix_name(site) for site in self.sites(context)]
        self._warn_of_seen(model, requests)
        changes: Changes = {}
        for first in range(0, len(requests), model.facts_at_once):
            group = requests[first : first + model.facts_at_once]
            texts = [continuation(model, request.prompt, request.object) for request in group]
            with torch.no_grad():
                updates = self.weights.network(model, texts, model.compute(read_gradients, self.layers, texts, {}))
            parts: list[Changes] = [
                {name: (self.strength * values.T, keys) for name, (values, keys) in zip(matrices, update, strict=True)}
                for update in updates
            ]
            changes = combine(changes, combine(*parts))
        return changes

    def improve(
        self, context: EditContext, requests: Sequence[EditRequest], changes: Changes, missed: list[EditRequest], n: int
    ) -> Changes:
        """Edit the edited model again, for the requests that missed. See `Method.improve`."""
        with context.model.changed(changes):
            return combine(changes, self.propose(context, missed))

    def _warn_of_seen(self, model: Model, requests: Sequence[EditRequest]) -> None:
        seen = [request for request in requests if request_mark(request) in self.weights.seen]
        if seen and ("told of training", self.weights) not in model.memo:
            model.memo["told of training", self.weights] = True
            log.warning("%s was trained on %r. Scores on such requests flatter it.", self.label, seen[0].prompt)

    def save(self, path: str | os.PathLike) -> Path:
        """Write the editor to a safetensors file, for `load_editor` or `--method`. Its `strength` is not saved.

        Args:
            path: The file. An earlier editor of that name is replaced, but no other kind of file is.

        Returns:
            The file's path.
        """
        self.check_destination(path)
        learnt, base = self.weights, self.base
        description = {
            "design": learnt.network.design,
            "base": {"name": base.name, "revision": base.revision, "dtype": base.dtype},
            "sketched": list(base.sketch),
            "training": learnt.training,
            "seen": sorted(learnt.seen),
        }
        tensors = {**learnt.network.state_dict(), "sketch": torch.stack(list(base.sketch.values()))}
        return files.write(Path(path).expanduser(), files.EDITOR, tensors, description)

    @staticmethod
    def check_destination(path: str | os.PathLike) -> None:
        """Find out before a long training whether `save` can write. If not, raise its `TraceError` now.

        Args:
            path: The file for `save`.
        """
        require_writable(Path(path).expanduser())
        files.require_replaceable(Path(path).expanduser())


class Mend(TrainedEditor):
    name = "mend"


class KnowledgeEditor(TrainedEditor):
    name = "ke"
    together = False


def editor_of(learnt: Learnt) -> TrainedEditor:
    return {"mend": Mend, "ke": KnowledgeEditor}[learnt.network.design["method"]](weights=learnt)


def load_editor(path: str | os.PathLike) -> TrainedEditor:
    """Read a trained editor from its file.

    Args:
        path: A file that `TrainedEditor.save` or `trace-remote train-editor` wrote.

    Returns:
        The editor, to give to `edit` or `evaluate` as `method=`.

    Examples:
        >>> file = tr.train_editor(model, "ke", steps=0, tokens=200).save("ke.safetensors")
        >>> tr.load_editor(file).name
        'ke'
    """
    tensors, description = files.read(Path(path).expanduser(), files.EDITOR)
    sketch = dict(zip(description["sketched"], tensors.pop("sketch"), strict=True))
    network = new_network(description["design"])
    network.load_state_dict(tensors)
    base = Origin(**description["base"], sketch=sketch)
    return editor_of(Learnt(network, base, description["training"], frozenset(description["seen"])))


def method_named(method: Any) -> Any:
    """What a user gave as a method, with the path of a trained editor's file replaced by that editor."""
    if isinstance(method, str) and method in NETWORKS:
        raise TraceError(
            f"{method} has to be trained for the model first, with tr.train_editor or `trace-remote train-editor`: "
            "then give the trained editor, or its file, as the method."
        )
    is_path = isinstance(method, os.PathLike) or (isinstance(method, str) and not {".", "/"}.isdisjoint(method))
    return load_editor(method) if is_path else method
