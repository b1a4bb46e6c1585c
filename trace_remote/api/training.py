"""Training an editor, as a function."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from trace_remote.api.arguments import public
from trace_remote.data.request import EditRequest
from trace_remote.editing.editor import _require_editable
from trace_remote.editing.learned.examples import split_examples
from trace_remote.editing.learned.network import Design
from trace_remote.editing.learned.trained import (
    NETWORKS,
    Learnt,
    TrainedEditor,
    editable_layers,
    editor_of,
    new_network,
    request_mark,
)
from trace_remote.editing.learned.training import Plan, Trainer
from trace_remote.editing.origin import Origin
from trace_remote.editing.scoring import require_encodable
from trace_remote.editing.texts import model_cache
from trace_remote.engine.changes import projection_path
from trace_remote.engine.matrices import matrix_shape
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import distinct
from trace_remote.validation import require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

MINUTES = 30
BLOCKS = 3
_NO_REQUESTS = "There are no edit requests: give a list of them, or None to train on the model's own text."


@public
def train_editor(
    model: Model,
    method: str,
    *,
    requests: Iterable[EditRequest] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    layers: int | Iterable[int] | None = None,
    size: int = 256,
    batch: int = 8,
    rate: float | None = None,
    edit_weight: float = 0.1,
    tokens: int = 8000,
    seed: int = 0,
    progress: Progress = no_progress,
) -> TrainedEditor:
    """Train MEND or KnowledgeEditor for a model. The model is left as it was.

    A tenth of the data is held out for validation, and the editor is returned as it was at its best validation. If
    training is interrupted, the same call goes on from where it was at most a minute earlier.

    Args:
        model: The model, from `load`, with no edit applied.
        method: "mend" or "ke".
        requests: Edit requests to train on, or anything that `read_edits` reads. Their paraphrases teach the editor to
            generalise, and their neighbours to be specific. By default, edits are made up from the model's own text.
        minutes: How long to train, over all interrupted calls. By default 30, unless `steps` is given.
        steps: The most steps to train for. Without `minutes`, training is repeatable. 0 gives the untrained editor.
        layers: The layers whose MLPs' output matrices it will change, from 0. By default the last three.
        size: The rank of MEND's layers, or the width of KnowledgeEditor's.
        batch: How many examples make a step.
        rate: Adam's highest learning rate. By default 0.006 for MEND, and 0.001 for KnowledgeEditor.
        edit_weight: The weight of the new object's NLL in the loss, beside 1 for the drift of other text.
        tokens: How much text the model writes, for made-up edits and as the text that edits must leave alone.
        seed: The seed of the first weights and of the order of the examples.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).
            Each validation is logged at the level INFO.

    Returns:
        The editor, to give to `edit` or `evaluate` as `method=`. Its `save` keeps it for another day.

    Examples:
        >>> editor = tr.train_editor(model, "mend", steps=1, tokens=200)
        >>> [scores["step"] for scores in editor.training["validation"]]
        [0, 1]
    """
    require_choice("The method", method, list(NETWORKS))
    require_count("The size", size, 10**4)
    require_count("The number of tokens", tokens, 10**8, least=200)
    minutes = MINUTES if minutes is None and steps is None else minutes
    rate = NETWORKS[method].rate if rate is None else rate
    plan = Plan(minutes=minutes, steps=steps, batch=batch, rate=rate, edit_weight=edit_weight, seed=seed)
    listed = [] if requests is None else list(distinct(requests, EditRequest, _NO_REQUESTS).values())
    with model.steady():
        _require_editable(model)
        if model.edits:
            raise TraceError(f"An editor is trained for the unedited model: undo {model.edits[0]} first.")
        design = _design(model, method, layers, int(size))
        require_encodable(model, listed)
        data = content_id([request.id for request in listed]) if listed else "own text"
        settings = asdict(plan) | {"size": int(size), "tokens": int(tokens), "requests": len(listed), "data": data}
        checkpoint = model_cache(model) / f"unfinished-editor-{content_id([design, settings])}.safetensors"
        network, examples = new_network(design, plan.seed), split_examples(model, listed, int(tokens), progress)
        record = Trainer(model, network, plan, examples).train(checkpoint, progress)
        base = Origin.of(model)
    training = {"settings": settings, **asdict(record)}
    return editor_of(Learnt(network, base, training, frozenset(map(request_mark, listed))))


def _design(model: Model, method: str, layers: int | Iterable[int] | None, size: int) -> Design:
    editable = editable_layers(model)
    if not editable:
        raise TraceError(
            f"The MLPs of {model.name} have no single output matrix, as in a mixture of experts, so no editor can be "
            "trained for it: edit with another method, and module='attn'."
        )
    given = editable[-BLOCKS:] if layers is None else list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in given or [None]:
        require_choice("A layer to edit", layer, editable)
    chosen, matrices = sorted({int(layer) for layer in given}), model.projections()
    shapes = [list(matrix_shape(matrices[projection_path(model.layout, (layer, "mlp"))])) for layer in chosen]
    width = model.layout["embedding_width"]
    return Design(method=method, layers=chosen, shapes=shapes, size=size, embedding_width=width)
