"""The facts that several models all know, so that they can be compared fact by fact."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from trace_remote.api.arguments import model_or_lazy, public
from trace_remote.api.known import KnownFacts, choose, stored_choice
from trace_remote.api.lazy import LazyModel, in_memory, remembered
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.runs.runner import StorePath

if TYPE_CHECKING:
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)

ENOUGH = 20
SPARE = 10
"""How many times as many facts the first model is asked for, since each later one loses some."""


@public
def known_to_all(
    models: Iterable[Model | LazyModel],
    facts: Iterable[Fact],
    n: int = 100,
    *,
    keep_copies: bool = False,
    keep_unknown: bool = False,
    store: StorePath = None,
) -> KnownFacts | None:
    """Choose the first `n` facts that several models all know.

    The first model is asked for ten times as many facts as you want, and at least 200. Each later model keeps those
    that it knows too. So it pays to name the weakest model first.

    Args:
        models: Loaded models, lazy ones or names. Each is let go before the next is asked for, so with lazy models
            or a generator only one is in memory at a time.
        facts: The facts to choose from, or anything that `read_facts` reads.
        n: How many facts to choose.
        keep_copies: Also take facts whose object stands in the prompt, where a model can copy it.
        keep_unknown: Take every fact that all the models can tokenise, known or not. A warning says how many are not.
        store: A folder in which to keep each model's verdict on each fact, so that no fact is tried twice.

    Returns:
        The shared facts. None, with a warning, if they are fewer than `n` and also fewer than 20.

    Examples:
        >>> with_bos = tr.load(model.hf, tokenizer=model.tokenizer, bos=True)
        >>> len(tr.known_to_all([model, with_bos], facts, n=1))
        1
    """
    shared, left, most = KnownFacts(), list(facts), SPARE * max(n, ENOUGH)
    asked = 0
    for model in map(
        model_or_lazy, [models] if isinstance(models, str) or not isinstance(models, Iterable) else models
    ):
        try:
            chosen = _known_to(model, left, most, store, keep_copies, keep_unknown)
        except TraceError as error:
            log.warning("%s is left out of the search for shared facts: %s", model.name, error)
        else:
            shared.skipped |= {fact: f"{model.name}: {reason}" for fact, reason in chosen.skipped.items()}
            shared.unknown |= {fact: f"{model.name}: {reason}" for fact, reason in chosen.unknown.items()}
            shared.stored |= chosen.stored
            # The first model settles which of a fact's answers is traced.
            left, asked = [replace(fact, aliases=()) for fact in chosen], asked + 1
        del model
        gc.collect()
        if len(left) < min(n, ENOUGH):
            log.warning(
                "The models have only %d facts in common, of the first %d at most that the first one knows. Naming the "
                "weakest model first may find more.",
                len(left),
                most,
            )
            return None
    shared.extend(left[:n])
    shared.unknown = {fact: shared.unknown[fact] for fact in shared if fact in shared.unknown}
    if shared.unknown:
        log.warning("%d of the %d facts that are kept are not known to every model.", len(shared.unknown), len(shared))
    return shared if asked else None


def _known_to(
    given: Model | LazyModel, facts: list[Fact], n: int, store: StorePath, keep_copies: bool, keep_unknown: bool
) -> KnownFacts:
    if (chosen := stored_choice(remembered(given), facts, n, store, keep_copies, keep_unknown)) is not None:
        return chosen
    with in_memory(given) as model:
        return choose(model, facts, n, store, keep_copies, keep_unknown=keep_unknown)
