"""Choose the facts that a model knows, and record why the others were passed over."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import encode
from trace_remote.experiments.selection import Selection, commonest_reasons
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import Runner, StorePath, distinct
from trace_remote.store.catalog import Store
from trace_remote.store.schema import Record
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)


class KnownFacts(list[Fact]):
    """The facts that a model knows, in their order."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[Fact, str] = {}
        """Those passed over on the way, each with the reason."""
        self.stored = Store({})
        """The record of both, if there is a store."""


@public
def known(
    model: Model,
    facts: Fact | Iterable[Fact],
    n: int | None = 100,
    *,
    keep_copies: bool = False,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> KnownFacts:
    """The first `n` facts (all, for None) that the model recalls.

    It recalls a fact if greedy decoding gives the object, or one of the fact's `aliases`, and the word ends there.
    The fact that comes back has the answer that the model gave as its object.

    Args:
        keep_copies: Also take facts whose object stands in the prompt, where the model can copy it.
    """
    count = len(distinct(facts))
    chosen = choose(model, facts, count if n is None else n, store, keep_copies, progress)
    if not chosen:
        raise TraceError(f"{model.name} knows 0 of the {count:,} facts. {commonest_reasons(chosen.skipped)}")
    if n is not None and len(chosen) < n:
        reasons = commonest_reasons(chosen.skipped)
        log.warning(
            "%s knows only %d of the %d facts, not the %d asked for. %s", model.name, len(chosen), count, n, reasons
        )
    progress(Selection.name, len(chosen), len(chosen))
    return chosen


def _with_each_answer(facts: Fact | Iterable[Fact]) -> dict[str, list[Fact]]:
    """By a fact's id: the fact, and then the same with each of its other answers as the object."""
    listed = [facts] if isinstance(facts, Fact) else list(facts)
    answers: dict[str, dict[str, None]] = {label: {} for label in distinct(listed)}
    for fact in listed:
        answers[fact.id] |= dict.fromkeys(fact.aliases)
    return {
        label: [fact, *(replace(fact, object=answer, aliases=()) for answer in answers[label])]
        for label, fact in distinct(listed).items()
    }


def choose(
    model: Model,
    facts: Fact | Iterable[Fact],
    wanted: int,
    store: StorePath,
    keep_copies: bool,
    progress: Progress = no_progress,
) -> KnownFacts:
    """As many as `wanted`, or as there are."""
    require_count("n", wanted, 10**9)
    with model.steady():
        return _choose(
            Runner(model, Selection(keep_copies), store), list(_with_each_answer(facts).values()), wanted, progress
        )


def _choose(runner: Runner, candidates: list[list[Fact]], wanted: int, progress: Progress) -> KnownFacts:
    reasons: dict[str, str] = {}
    if runner.run and runner.begin() and (stored := runner.run.dataset()) is not None:
        reasons = dict(zip(stored.prompt.values, stored.skipped.values[0], strict=True))

    chosen = KnownFacts()
    fresh: dict[str, Record] = {}
    examined: Iterator[dict[str, Record]] = iter(())
    seen: set[str] = set()
    shown: set[str] = set()
    progress(Selection.name, 0, wanted)

    def store_seen() -> None:
        records = {label: fresh.pop(label) for label in seen & fresh.keys()}
        if runner.run and records:
            runner.run.add(runner.dataset(records))

    for index, forms in enumerate(candidates):
        labels = [form.id for form in forms]
        while any(label not in reasons for label in labels):
            store_seen()
            if not (records := next(examined, None)):
                # Enough, as a rule, to end the search in one go: each round is a job on NDIF.
                ahead = chain.from_iterable(candidates[index : index + min(32 + 6 * (wanted - len(chosen)), 2000)])
                examined = _examine(runner, {fact.id: fact for fact in ahead if fact.id not in reasons})
                continue
            fresh |= records
            reasons |= {label: record["skipped"] for label, record in records.items()}
        seen.update(labels)
        label, fact = next(
            (pair for pair in zip(labels, forms, strict=True) if not reasons[pair[0]]), (labels[0], forms[0])
        )
        if reasons[label]:
            chosen.skipped[fact] = reasons[label]
        elif label not in shown:
            chosen.append(fact)
            progress(Selection.name, len(chosen), wanted)
        shown.add(label)
        if len(chosen) == wanted:
            break

    store_seen()
    if runner.run:
        runner.run.compact()
        chosen.stored = Store({runner.run: shown})
    return chosen


def _examine(runner: Runner, facts: dict[str, Fact]) -> Iterator[dict[str, Record]]:
    records = {}
    for label, fact in facts.items():
        try:
            encode(runner.model, fact)
        except TraceError as error:
            records[label] = runner.describe(fact, None) | {"p_clean": np.float32("nan"), "skipped": str(error)}
    if records:
        yield records
    yield from runner.measure({label: fact for label, fact in facts.items() if label not in records})
