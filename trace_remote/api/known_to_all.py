"""The facts that several models all know, so that they can be compared fact by fact."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trace_remote.api.arguments import model_or_lazy, public
from trace_remote.api.known import KnownFacts, choose
from trace_remote.api.lazy import LazyModel, with_model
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
    store: StorePath = None,
) -> KnownFacts | None:
    """The first `n` facts that every model knows; None if that leaves fewer than 20, and fewer than `n`.

    Each model is let go before the next is asked for, so `models` can be `LazyModel`s or a generator.
    """
    shared, left, most = KnownFacts(), list(facts), SPARE * max(n, ENOUGH)
    asked = 0
    for model in map(
        model_or_lazy, [models] if isinstance(models, str) or not isinstance(models, Iterable) else models
    ):
        try:
            own = with_model(model, partial(choose, facts=left, wanted=most, keep_copies=keep_copies, store=store))
        except TraceError as error:
            log.warning("%s is left out of the search for shared facts: %s", model.name, error)
        else:
            shared.skipped |= {fact: f"{model.name}: {reason}" for fact, reason in own.skipped.items()}
            shared.stored |= own.stored
            # The first model settles which of a fact's answers is traced.
            left, asked = [replace(fact, aliases=()) for fact in own], asked + 1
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
    return shared if asked else None
