"""Choose the facts that a model knows, and record why the others were passed over."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.api.agreed import AgreedVerdicts
from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.experiments.lead_in_rules import LeadIn
from trace_remote.experiments.lead_ins import encode_with, key_of, notes_in, remembered_by
from trace_remote.experiments.selection import Selection, commonest_reasons, was_measured
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.finder import RunFinder
from trace_remote.runs.runner import Runner, StorePath, distinct
from trace_remote.store.catalog import Store
from trace_remote.store.run import Run
from trace_remote.store.schema import Record
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)


class KnownFacts(list[Fact]):
    """A list of the facts that a model knows, in their order, as `known` gives it.

    Attributes:
        skipped: The facts that were passed over on the way, each with the reason.
        unknown: With `keep_unknown`, those in the list that the model does not recall, each with the reason.
        lead_ins: For those in the list that have a lead-in, the model's own words before the object.
        stored: The stored record of both kinds of fact. It is empty if no store was given.

    Examples:
        >>> wrong = tr.Fact("{} was developed by", "Windows XP", "Apple")
        >>> tr.known(model, [wrong, *facts], n=1).skipped[wrong]
        "the model says ' the'"
    """

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[Fact, str] = {}
        self.unknown: dict[Fact, str] = {}
        self.lead_ins: dict[Fact, str] = {}
        self.stored = Store({})


@public
def known(
    model: Model,
    facts: Fact | Iterable[Fact],
    n: int | None = 100,
    *,
    keep_copies: bool = False,
    keep_unknown: bool = False,
    store: StorePath = None,
    progress: Progress = no_progress,
) -> KnownFacts:
    """Choose the first `n` facts that the model recalls.

    The model recalls a fact if greedy decoding gives the object, or one of the fact's `aliases`, and the word ends
    there. A fact that comes back has the answer that the model gave as its object. With a lead-in (see `load`), a few
    other words may come first.

    Args:
        model: A model from `load`.
        facts: The facts to choose from, or anything that `read_facts` reads.
        n: How many facts to choose, or None for all that the model recalls. If it recalls fewer, you get a warning.
        keep_copies: Also take facts whose object stands in the prompt, where the model can copy it.
        keep_unknown: Take every fact that can be tokenised, recalled or not. A warning says how many are not.
        store: A folder in which to keep the verdict on each fact, so that no fact is tried twice.
        progress: True for a progress bar, or a function of the step's name, the number done and the total.

    Returns:
        The chosen facts, with the reasons why others were passed over.

    Raises:
        TraceError: If the model recalls none of the facts. The message gives the commonest reasons.

    Examples:
        >>> wrong = tr.Fact("{} was developed by", "Windows XP", "Apple")
        >>> tr.known(model, [wrong, *facts], n=2) == facts[:2]
        True
    """
    chosen = choose(model, facts, n, store, keep_copies, progress, keep_unknown)
    announce(model.name, chosen, facts, n, progress)
    return chosen


def announce(name: str, chosen: KnownFacts, facts: Fact | Iterable[Fact], n: int | None, progress: Progress) -> None:
    """Say if the model of this name knows too few of the facts."""
    count = len(distinct(facts))
    if not chosen:
        raise TraceError(f"{name} knows 0 of the {count:,} facts. {commonest_reasons(chosen.skipped)}")
    if n is not None and len(chosen) < n:
        verb, reasons = "can be given" if chosen.unknown else "knows", commonest_reasons(chosen.skipped)
        log.warning(
            "%s %s only %d of the %d facts, not the %d asked for. %s", name, verb, len(chosen), count, n, reasons
        )
    if chosen.unknown:
        log.warning(
            "%s does not know %d of the %d facts that are kept, so an average over them is not about recall alone. %s",
            *(name, len(chosen.unknown), len(chosen), commonest_reasons(chosen.unknown)),
        )
    progress(Selection.name, len(chosen), len(chosen))


def _with_each_answer(facts: Fact | Iterable[Fact]) -> dict[str, list[Fact]]:
    """By a fact's id: the fact, and then the same with each of its other answers as the object."""
    listed = [facts] if isinstance(facts, Fact) else list(facts)
    answers: dict[str, dict[str, None]] = {fact_id: {} for fact_id in distinct(listed)}
    for fact in listed:
        answers[fact.id] |= dict.fromkeys(fact.aliases)
    return {
        fact_id: [fact, *(replace(fact, object=answer, aliases=()) for answer in answers[fact_id])]
        for fact_id, fact in distinct(listed).items()
    }


class _Search:
    """Goes through the facts in order, as far as it has verdicts, until the model knows `n` of them."""

    def __init__(self, facts: Fact | Iterable[Fact], n: int | None, progress: Progress, keep_unknown: bool) -> None:
        self._candidates = list(_with_each_answer(facts).values())
        self._wanted = len(self._candidates) if n is None else n
        require_count("n", self._wanted, 10**9)
        self._progress, self._keep_unknown = progress, keep_unknown
        self._next, self._chosen = 0, KnownFacts()
        self._shown: set[str] = set()
        self.seen: set[str] = set()
        self.reasons: dict[str, str] = {}
        """The verdicts, by id: why the fact is passed over, or "" if it is known."""

    def start(self, run: Run | None) -> None:
        if run and (stored := run.dataset()) is not None:
            self.reasons = dict(zip(stored.prompt.values, stored.skipped.values[0], strict=True))
        self._progress(Selection.name, 0, self._wanted)

    def advance(self) -> bool:
        """Whether it has come to its end. Otherwise the next fact needs a verdict."""
        while self._next < len(self._candidates) and len(self._chosen) < self._wanted:
            forms = {form.id: form for form in self._candidates[self._next]}
            if not forms.keys() <= self.reasons.keys():
                return False
            self.seen.update(forms)
            fact_id = min(forms, key=lambda form: bool(self.reasons[form]))  # the first known form, or else the first
            reason = self.reasons[fact_id]
            if reason and not (self._keep_unknown and was_measured(reason)):
                self._chosen.skipped[forms[fact_id]] = reason
            elif fact_id not in self._shown:
                self._chosen.append(forms[fact_id])
                self._chosen.unknown |= {forms[fact_id]: reason} if reason else {}
                self._progress(Selection.name, len(self._chosen), self._wanted)
            self._shown.add(fact_id)
            self._next += 1
        return True

    def ahead(self) -> dict[str, Fact]:
        """The facts to try next: enough, as a rule, to end the search in one go, as each round is a job on NDIF."""
        missing = self._wanted - len(self._chosen)
        stop = self._next + min(32 + (1 if self._keep_unknown else 6) * missing, 2000)
        forms = chain.from_iterable(self._candidates[self._next : stop])
        return {form.id: form for form in forms if form.id not in self.reasons}

    def finish(self, run: Run | None, found: dict[str, LeadIn]) -> KnownFacts:
        texts = {fact: found.get(key_of(fact), LeadIn()).text for fact in self._chosen}
        self._chosen.lead_ins = {fact: text.strip() for fact, text in texts.items() if text.strip()}
        if run:
            run.compact()
            self._chosen.stored = Store({run: self._shown})
        return self._chosen


def stored_choice(
    finder: RunFinder | None,
    facts: Iterable[Fact],
    n: int | None,
    store: StorePath,
    keep_copies: bool,
    keep_unknown: bool = False,
) -> KnownFacts | None:
    """What `choose` would give, if the store has every verdict that this takes."""
    if finder is None or store is None or not finder.stored_ids(run := finder.find(Selection(keep_copies), store)):
        return None
    search = _Search(facts, n, no_progress, keep_unknown)
    search.start(run)
    return search.finish(run, notes_in(run.folder) | AgreedVerdicts(run).lead_ins) if search.advance() else None


def choose(
    model: Model,
    facts: Fact | Iterable[Fact],
    n: int | None,
    store: StorePath,
    keep_copies: bool,
    progress: Progress = no_progress,
    keep_unknown: bool = False,
) -> KnownFacts:
    """The first `n` facts that the model knows, or as many as there are.

    Facts are tried in batches. The verdicts past the last one needed wait in the run's ledger, for a larger `n`.
    """
    search = _Search(facts, n, progress, keep_unknown)
    with model.steady():
        runner = Runner(model, Selection(keep_copies), store)
        runner.begin()
        search.start(runner.run)
        stored, agreed = set(search.reasons), AgreedVerdicts(runner.run)
        asked: dict[str, Fact] = {}
        examined: Iterator[dict[str, Record]] = iter(())
        while True:
            unstored = {fact_id: record for fact_id, record in agreed.records.items() if fact_id not in stored}
            search.reasons |= {fact_id: record["skipped"] for fact_id, record in unstored.items()}
            is_done = search.advance()
            if runner.run and (seen := {fact_id: unstored[fact_id] for fact_id in search.seen - stored}):
                runner.run.add(runner.dataset(seen))
            stored |= search.seen
            if is_done:
                remembered_by(model).update(agreed.lead_ins)
                return search.finish(runner.run, remembered_by(model))
            if records := next(examined, None):
                keys = {key_of(asked[fact_id]) for fact_id in records}
                agreed.add(records, {key: found for key, found in remembered_by(model).items() if key in keys})
            else:
                examined = _examine(runner, asked := search.ahead())


def _examine(runner: Runner, facts: dict[str, Fact]) -> Iterator[dict[str, Record]]:
    records = {}
    for fact_id, fact in facts.items():
        try:
            encode_with(runner.model, fact)
        except TraceError as error:
            records[fact_id] = runner.describe(fact, None) | {"p_clean": np.float32("nan"), "skipped": str(error)}
    if records:
        yield records
    yield from runner.measure({fact_id: fact for fact_id, fact in facts.items() if fact_id not in records})
