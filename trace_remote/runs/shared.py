"""The facts that several models all know, so that they can be compared fact by fact."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from trace_remote.facts.fact import Fact
from trace_remote.runs.known import KnownFacts, choose
from trace_remote.runs.runner import StorePath, no_progress

if TYPE_CHECKING:
    from trace_remote.engine.model import Model

log = logging.getLogger(__name__)

ENOUGH = 20
SPARE = 10
"""How many times as many facts the first model is asked for, since each later one loses some."""


def known_to_all(
    models: Iterable[Model], facts: Iterable[Fact], n: int = 100, *, store: StorePath = None
) -> KnownFacts | None:
    """The first `n` facts that every model knows; None if that leaves fewer than 20, and fewer than `n`.

    Each model is let go before the next is asked for, so `models` can be a generator that loads them.
    """
    shared, left = KnownFacts(), list(facts)
    for model in models:
        own = choose(model, left, SPARE * max(n, ENOUGH), store, no_progress)
        shared.skipped |= {fact: f"{model.name}: {reason}" for fact, reason in own.skipped.items()}
        shared.stored |= own.stored
        left = list(own)
        del model
        gc.collect()
        if len(left) < min(n, ENOUGH):
            log.warning("The models know only %d of these facts in common: too few to compare them on.", len(left))
            return None
    shared.extend(left[:n])
    return shared
