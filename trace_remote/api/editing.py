"""Editing, evaluation and consistency as functions."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from trace_remote.api.arguments import public, require_known
from trace_remote.data.fact import Fact
from trace_remote.data.request import EditRequest, in_batches, with_paraphrases, with_whole_cases, without_conflicts
from trace_remote.editing.consistency import Consistency
from trace_remote.editing.edit import Edit
from trace_remote.editing.editor import Editor
from trace_remote.editing.evaluation import EditorEvaluation, Evaluation
from trace_remote.editing.methods import Method
from trace_remote.editing.methods.mass_editing import remembering
from trace_remote.editing.origin import Origin
from trace_remote.editing.retries import making
from trace_remote.editing.scoring import require_encodable
from trace_remote.editing.sequence import earlier_memory, in_sequence
from trace_remote.editing.watching import Watch
from trace_remote.errors import RefusedEditError, TraceError
from trace_remote.experiments.measurement import encode
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath, distinct, results
from trace_remote.store.schema import join_models
from trace_remote.validation import require_count
from trace_remote.writing import require_writable

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

_NO_REQUESTS = "There are no edit requests: give an EditRequest or a list of them, as read_edits returns."
_OTHER_OPTIONS = {
    "edit": ["batch", "watch", "progress"],
    "evaluate": ["generate", "plus", "store", "edit", "batch", "progress"],
}


def _editor(function: str, method: str | Method | Editor, options: dict[str, Any]) -> Editor:
    editor = method if isinstance(method, Editor) else Editor(method)
    require_known(function, options, [*editor.option_names, *_OTHER_OPTIONS[function]])
    return editor.with_options(options)


@public
def edit(
    model: Model,
    requests: EditRequest | Iterable[EditRequest],
    *,
    method: str | Method | Editor = "rome",
    batch: int | None = None,
    watch: int = 100,
    progress: Progress = no_progress,
    **options: Any,
) -> Edit:
    """Compute an edit that makes the model say each request's new object. The model is left as it was.

    A request is tried again if the edit does not give its new object, gives that object to other subjects too, or
    makes the model's text loop. A request that still fails is listed in `Edit.failed`. If a call with several requests
    is interrupted, the same call goes on where it stopped. MEMIT and AlphaEdit spare the requests of the edits that are
    applied, so an edit can be continued: apply it, make the next one, and add the two.

    Args:
        model: The model, from `load`.
        requests: An `EditRequest`, a list of them, or anything that `read_edits` reads.
        method: "rome", "memit", "alphaedit", "ft" or "ft-l"; a `Method` with its options, such as
            `Rome(layer=1, clamp=4)`; a trained editor, or its file; or an `Editor`.
        batch: Edit this many requests at a time, each batch on top of those before it. The probes are then off, unless
            `probe=True`. By default all the requests are one batch.
        watch: With `batch`, how many of the first requests to score along the way, for `analysis.sequence_scores`.
            With 0, nothing is scored.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).
        **options: Any option of `Editor`, such as `layer=8`, `strength=3` or `check=False`; or of the method, such as
            `steps=30`.

    Returns:
        The edit, which is not yet applied.

    Raises:
        RefusedEditError: If every request fails its checks.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method="rome", layer=1, strength=4, tokens=4000)
        >>> edit.failed
        []
        >>> with edit.applied(model):
        ...     tr.own_answer(model, request.prompt, request.subject).object
        'Rome'
    """
    editor, listed = _editor("edit", method, options), list(distinct(requests, EditRequest, _NO_REQUESTS).values())
    require_count("The batch", 1 if batch is None else batch, 10**6)
    require_count("The number of requests to watch", watch, 10**4, least=0)
    editor = replace(editor, probe=editor.check and batch is None) if editor.probe is None else editor
    without_conflicts(listed)
    for request in listed:
        encode(model, request)
    with model.steady():
        batches = in_batches(listed, batch) if batch else []
        watched = Watch.of(model, [*itertools.chain(*batches)][:watch]) if batch and watch else None
        attempt, on_top_of = editor.on(model, progress), model.edits
        base, run = Origin.of(model), {}
        if batch:
            outcome, curve = in_sequence(attempt, batches, watched, progress)
            run = {"batch": int(batch)} | ({"watched": watched.record, "curve": curve} if watched else {})
        else:
            with remembering(model, earlier_memory(attempt, listed)), making(attempt, listed, False, progress) as made:
                outcome = made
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
        {"prompt": request.prompt, "subject": request.subject, "new": request.object, "old": request.old}
        | {"failed": outcome.failed.get(request, ""), **outcome.notes.get(request, {})}
        for request in listed
    ]
    step = attempt.settings() | {"on_top_of": on_top_of, "damage": outcome.damage, "requests": described} | run
    if attempt.strength:
        step["strength"] = max(outcome.notes[made]["strength"] for made in outcome.notes.keys() - outcome.refused)
    return Edit(outcome.changes, base, [step])


@public
def evaluate(
    model: Model,
    requests: EditRequest | Iterable[EditRequest],
    *,
    generate: bool = True,
    store: StorePath = None,
    edit: Edit | None = None,
    method: str | Method | Editor | None = None,
    batch: int = 1,
    plus: bool = True,
    progress: Progress = no_progress,
    **options: Any,
) -> xr.Dataset:
    """Measure how much a model prefers the new objects to the old on the requests' prompts, paraphrases and neighbours.

    Args:
        model: The model, from `load`. It is scored as it is, with any edits that are applied.
        requests: An `EditRequest`, a list of them, or anything that `read_edits` reads.
        generate: Whether the model writes too, for fluency, consistency and free generation. That is slow.
        store: A folder in which to keep the results, so that a second call computes only what is missing.
        edit: An edit to score as well, or the path of its file.
        method: A method to score as well, in any form that `edit` takes. Each request is edited in, scored and undone
            in turn.
        batch: With a method, how many requests are edited in at once. Each batch is undone before the next; to score
            batches in sequence, make them with `edit`.
        plus: Whether to ask each neighbour behind the edited sentence too, for the scores of CounterFact+.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).
        **options: With a method, any option of `Editor` or of the method.

    Returns:
        A dataset over `model` and `prompt`, which `analysis.edit_scores` sums up. With an `edit` or a `method` it has
        two models: the given one, and then the edited one.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome", old="Paris")
        >>> results = tr.evaluate(model, request, generate=False, method=tr.Rome(layer=1, clamp=4), tokens=4000)
        >>> tr.analysis.edit_scores(results).exact.values.tolist()
        [0.0, 100.0]
    """
    listed = with_whole_cases(list(distinct(requests, EditRequest, _NO_REQUESTS).values()))
    by_id = distinct(listed)
    require_count("The batch", batch, 10**6)
    editor = _editor("evaluate", method or "rome", options)
    if method is None and (stray := [*options, *["batch"] * (batch > 1)]):
        raise TraceError(f"{stray[0]} is a setting of an editor: name its method too, or leave it out.")
    if method is not None and edit is not None:
        raise TraceError("Give an edit or a method, not both. To edit on top of an edit, apply it first.")
    if store is not None:
        require_writable(Path(store).expanduser() / Evaluation.name)
    plain = after = Evaluation(generate, plus)
    memory = {}
    with model.steady():
        if method is not None:
            batches, size = in_batches(by_id.values(), batch), min(batch, len(by_id))
            for together in batches:
                without_conflicts(together)
            require_encodable(model, listed)
            attempt = editor.on(model, progress)
            memory = earlier_memory(attempt, listed)
            after = EditorEvaluation(
                generate, plus, label=editor.label, attempt=attempt, batches=batches, size=size, progress=progress
            )
        with edit.applied(model) if edit else remembering(model, memory):
            datasets = [results(model, after, store, by_id, progress)]
        if edit or method is not None:
            before = results(model, plain, store, by_id, lambda _, done, total: progress("unedited", done, total))
            datasets.insert(0, before)
    return join_models(datasets).sel(prompt=list(by_id))


@public
def consistency(
    model: Model, facts: Fact | Iterable[Fact], *, store: StorePath = None, progress: Progress = no_progress
) -> xr.Dataset:
    """Ask for each fact in every one of its wordings, to see whether the model's answers agree.

    Args:
        model: The model, from `load`.
        facts: Facts, or anything that `read_facts` reads. The wordings of a fact are its prompt, its paraphrases and
            those of the other facts with the same subject, relation and object. A fact with one wording is left out.
        store: A folder in which to keep the results, so that a second call computes only what is missing.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A dataset with the `wordings` and their greedy `answers` of eight tokens, over `model`, `prompt` and `wording`.
        `analysis.consistency_scores` sums it up.

    Examples:
        >>> worded = tr.Fact("{} was developed by", "Windows XP", "Microsoft", paraphrases=["{} is a product of"])
        >>> tr.consistency(model, worded).answers.shape
        (1, 1, 2)
    """
    listed = [facts] if isinstance(facts, Fact) else list(facts)
    distinct(listed)
    worded = distinct(with_paraphrases(listed))
    aliases = np.array([json.dumps(fact.aliases) for fact in worded.values()], dtype=object)
    return results(model, Consistency(), store, worded, progress).assign_coords(aliases=("prompt", aliases))
