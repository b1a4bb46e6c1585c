"""Find facts in stored results by what they say.

Ids won't do: one row of a file has one id as a fact, another as an edit request and a third with its paraphrases,
and each changes with its relation's name.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr


class Wanted:
    """Facts and edit requests to look for."""

    def __init__(self, facts: Iterable[Any]) -> None:
        self._ids: set[str] = set()
        self._relations: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._true: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._new: dict[tuple[str, str], set[str]] = defaultdict(set)
        for fact in facts:
            question = fact.prompt, fact.subject
            self._ids.add(fact.id)
            self._relations[question].add(fact.relation)
            (self._new if hasattr(fact, "old") else self._true)[question] |= {fact.object, *fact.aliases}
            self._true[question] |= {getattr(fact, "old", "")} - {""}

    def ids_in(self, dataset: xr.Dataset) -> set[str]:
        """In one run. Of a fact that is stored in several versions, only the one that was given, if it is there."""
        stored = dataset.isel(model=0)
        olds = stored.old.values if "old" in stored else [""] * stored.sizes["prompt"]
        wordings = stored.wordings.values if "wordings" in stored else stored.text.values[:, None]
        columns = (stored[name].values for name in ("prompt", "text", "subject", "object", "relation"))
        versions: dict[tuple[str, str, str], dict[str, tuple[bool, bool]]] = defaultdict(dict)
        for label, text, subject, answer, relation, old, prompts in zip(*columns, olds, wordings, strict=True):
            for question in ((prompt, subject) for prompt in prompts):
                if question in self._relations and self._has(question, answer, old, "nll_rewrite" in stored):
                    versions[text, subject, answer][label] = label in self._ids, relation in self._relations[question]
        return {label for fits in versions.values() for label, fit in fits.items() if fit == max(fits.values())}

    def _has(self, question: tuple[str, str], answer: str, old: str, is_edit: bool) -> bool:
        true, new = self._true[question], self._new[question]
        if is_edit:
            return answer in new if new else not old or old in true
        return not true or answer in true | new or old in true
