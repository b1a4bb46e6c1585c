"""Choose the facts that a model knows, and record why the others were passed over."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import encode
from trace_remote.experiments.selection import Selection
from trace_remote.facts.fact import Fact
from trace_remote.runs.runner import Progress, Runner, StorePath, distinct, no_progress
from trace_remote.settings import require_count
from trace_remote.store.catalog import Store
from trace_remote.store.schema import Record

if TYPE_CHECKING:
    from trace_remote.engine.model import Model

log = logging.getLogger(__name__)


class KnownFacts(list[Fact]):
    """The facts that a model knows, in their order."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[Fact, str] = {}
        """Those passed over on the way, each with the reason."""
        self.stored = Store({})
        """The record of both, if there is a store."""


def known(
    model: Model,
    facts: Fact | Iterable[Fact],
    n: int | None = 100,
    *,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> KnownFacts:
    """The first `n` facts (all, for None) whose object greedy decoding gives."""
    candidates = distinct(facts)
    with model.steady():
        chosen = choose(model, candidates.values(), len(candidates) if n is None else n, store, progress)
    if not chosen:
        fact, reason = next(iter(chosen.skipped.items()))
        raise TraceError(
            f"{model.name} knows 0 of the {len(candidates):,} facts (for {fact.prompt!r}, {reason}): try easier "
            "facts or a larger model."
        )
    if n is not None and len(chosen) < n:
        log.warning(
            "%s knows only %d of the %d facts, not the %d asked for.", model.name, len(chosen), len(candidates), n
        )
    progress(Selection.name, len(chosen), len(chosen))
    return chosen


def choose(model: Model, facts: Iterable[Fact], wanted: int, store: StorePath, progress: Progress) -> KnownFacts:
    """As many as `wanted`, or as there are."""
    candidates = distinct(facts)
    require_count("n", wanted, 10**9)
    runner = Runner(model, Selection(), store)
    reasons: dict[str, str] = {}
    if runner.run and runner.begin() and (stored := runner.run.dataset()) is not None:
        reasons = dict(zip(stored.prompt.values, stored.skipped.values[0], strict=True))

    chosen = KnownFacts()
    fresh: dict[str, Record] = {}
    examined: Iterator[dict[str, Record]] = iter(())
    seen: list[str] = []
    progress(Selection.name, 0, wanted)

    def store_seen() -> None:
        records = {label: fresh.pop(label) for label in seen if label in fresh}
        if runner.run and records:
            runner.run.add(runner.dataset(records))

    for index, (label, fact) in enumerate(candidates.items()):
        while label not in reasons:
            store_seen()
            if not (records := next(examined, None)):
                # Enough, as a rule, to end the search in one go: each round is a job on NDIF.
                ahead = islice(candidates.items(), index, index + min(32 + 6 * (wanted - len(chosen)), 2000))
                examined = _examine(runner, {label: fact for label, fact in ahead if label not in reasons})
                continue
            fresh |= records
            reasons |= {label: record["skipped"] for label, record in records.items()}
        seen.append(label)
        if reasons[label]:
            chosen.skipped[fact] = reasons[label]
        else:
            chosen.append(fact)
            progress(Selection.name, len(chosen), wanted)
        if len(chosen) == wanted:
            break

    store_seen()
    if runner.run:
        runner.run.compact()
        chosen.stored = Store({runner.run: seen})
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
