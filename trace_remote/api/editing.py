"""Editing, evaluation and consistency as functions."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from trace_remote.api.arguments import public, require_known
from trace_remote.data.fact import Fact
from trace_remote.data.request import EditRequest, with_paraphrases, without_conflicts
from trace_remote.editing.consistency import Consistency
from trace_remote.editing.edit import Edit
from trace_remote.editing.editor import Editor
from trace_remote.editing.evaluation import EditorEvaluation, Evaluation
from trace_remote.editing.origin import Origin
from trace_remote.editing.retries import make
from trace_remote.editing.scoring import require_encodable
from trace_remote.errors import RefusedEditError, TraceError
from trace_remote.experiments.experiment import encode
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath, distinct, results
from trace_remote.store.schema import join_models
from trace_remote.validation import require_count
from trace_remote.writing import require_writable

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

_NO_REQUESTS = "There are no edit requests: give an EditRequest or a list of them, as read_edits returns."
_OWN_OPTIONS = {"edit": ["progress"], "evaluate": ["generate", "store", "edit", "batch", "progress"]}


def _editor(function: str, method: str | Editor, options: dict[str, Any]) -> Editor:
    require_known(function, options, [*(field.name for field in fields(Editor)), *_OWN_OPTIONS[function]])
    return replace(method, **options) if isinstance(method, Editor) else Editor(method, **options)


@public
def edit(
    model: Model,
    requests: EditRequest | Iterable[EditRequest],
    *,
    method: str | Editor = "rome",
    progress: Progress = no_progress,
    **options: Any,
) -> Edit:
    """Compute an edit that makes the model say each request's new object. The model is left as it was.

    A request whose edit misses, spreads to other subjects or makes text loop is tried again, and otherwise listed in
    `Edit.failed`. If all fail, that is an error. An interrupted call goes on where it stopped when it is made again.

    Args:
        method: "rome", "memit", "ft" or "ft-l".
        options: Any field of `Editor`, such as `module="attn"`, `layer=8` or `strength=3`.
    """
    editor, listed = _editor("edit", method, options), list(distinct(requests, EditRequest, _NO_REQUESTS).values())
    editor = replace(editor, probe=editor.check) if editor.probe is None else editor
    without_conflicts(listed)
    for request in listed:
        encode(model, request)
    with model.steady():
        chosen, on_top_of = editor.on(model, progress), model.edits
        outcome = make(editor, chosen, listed, scored=False, progress=progress)
        base = Origin.of(model)
    if outcome.failed:
        request, reason = next(iter(outcome.failed.items()))
        if not outcome.changes:
            raise RefusedEditError(
                f"The edit {request.text!r} is refused: {reason}. Try another method, layer or strength"
                f"{', or fewer requests' * (len(listed) > 1)}.",
                outcome.notes[request]["probes"],
            )
        log.warning("%d of %d requests failed, such as %r: %s.", len(outcome.failed), len(listed), request.text, reason)
    described = [
        {"prompt": own.prompt, "subject": own.subject, "new": own.object, "old": own.old}
        | {"failed": outcome.failed.get(own, ""), **outcome.notes.get(own, {})}
        for own in listed
    ]
    strength = max(note["strength"] for own, note in outcome.notes.items() if own not in outcome.refused)
    step = editor.settings(chosen) | {"strength": strength}
    step |= {"on_top_of": on_top_of, "damage": outcome.damage, "requests": described}
    return Edit(outcome.changes, base, [step])


@public
def evaluate(
    model: Model,
    requests: EditRequest | Iterable[EditRequest],
    *,
    generate: bool = True,
    store: StorePath = None,
    edit: Edit | None = None,
    method: str | Editor | None = None,
    batch: int = 1,
    progress: Progress = no_progress,
    **options: Any,
) -> xr.Dataset:
    """Score the model, as it is, on the requests' prompts. Pass the result to `analysis.edit_scores`.

    With an `edit` or a `method` the result has two models: this one, and then the edited one.

    Args:
        generate: Also sample text, for fluency and consistency. That takes most of the time.
        edit: An edit to score.
        method: An editor to score: each request is edited in, scored and undone in turn.
        batch: With a method, how many requests are edited in at once.
        options: With a method, any field of `Editor`.
    """
    by_id = distinct(requests, EditRequest, _NO_REQUESTS)
    require_count("The batch", batch, 10**6)
    _editor("evaluate", method or "rome", options)
    if method is None and (stray := [*options, *["batch"] * (batch > 1)]):
        raise TraceError(f"{stray[0]} is a setting of an editor: name its method too, or leave it out.")
    if method is not None and edit is not None:
        raise TraceError("Give an edit or a method, not both. To edit on top of an edit, apply it first.")
    if store is not None:
        require_writable(Path(store).expanduser() / Evaluation.name)
    plain = after = Evaluation(bool(generate))
    with model.steady():
        if method is not None:
            editor, listed = _editor("evaluate", method, options), list(by_id.values())
            batches = [listed[start : start + batch] for start in range(0, len(listed), batch)]
            for together in batches:
                without_conflicts(together)
            require_encodable(model, listed)
            after = EditorEvaluation(plain.generate, editor=editor, method=editor.on(model, progress), batches=batches)
        with edit.applied(model) if edit else nullcontext():
            datasets = [results(model, after, store, by_id, progress)]
        if edit or method is not None:
            before = results(model, plain, store, by_id, lambda _, done, total: progress("unedited", done, total))
            datasets.insert(0, before)
    return join_models(datasets).sel(prompt=list(by_id))


@public
def consistency(
    model: Model, facts: Fact | Iterable[Fact], *, store: StorePath = None, progress: Progress = no_progress
) -> xr.Dataset:
    """The model's greedy answer to every wording of each fact. Pass the result to `analysis.consistency_scores`."""
    listed = [facts] if isinstance(facts, Fact) else list(facts)
    distinct(listed)
    return results(model, Consistency(), store, distinct(with_paraphrases(listed)), progress)
