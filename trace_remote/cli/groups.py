"""The order in which `study --by` takes facts, so that the first `-n` of them fill several groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import chain, zip_longest

import trace_remote as tr
from trace_remote.analysis.controls import ENOUGH_FACTS
from trace_remote.analysis.groups import FEWEST, MOST
from trace_remote.cli import console


def in_turns(facts: list[tr.Fact], groups: dict[tr.Fact, list[str]], column: str, n: int | None) -> list[tr.Fact]:
    """The largest groups take turns, as many as `n` facts can fill. The others follow, since pools draw on them."""
    members: dict[str, list[tr.Fact]] = defaultdict(list)
    for fact, labels in groups.items():
        for label in labels:
            members[label].append(fact)
    usable = sorted((label for label in members if len(members[label]) >= FEWEST), key=lambda name: -len(members[name]))
    if len(usable) < 2:
        raise tr.TraceError(
            f"--by {column} takes two groups with at least {FEWEST} facts each. The facts have {len(members):,} "
            f"groups, of which {len(usable)} are that large: choose another column, or add facts."
        )
    if n is not None and n < 2 * FEWEST:
        raise tr.TraceError(f"-n counts the facts of all groups together: --by needs -n {2 * FEWEST} or more.")
    taken = usable[: MOST if n is None else min(MOST, max(2, n // ENOUGH_FACTS))]
    if len(taken) < len(usable):
        remedy = "; a larger -n takes more groups" if len(taken) < MOST else ""
        console.say(f"Facts are taken from the {len(taken)} largest of {len(members):,} groups first{remedy}.")
    # Facts that several groups have in their own words come first, and in one order, so that they can be paired.
    held = Counter(pair for label in taken for pair in dict.fromkeys(map(_about, members[label])))
    places = {pair: place for place, (pair, _) in enumerate(held.most_common())}
    queues = (sorted(members[label], key=lambda fact: places[_about(fact)]) for label in taken)
    # If those run out, one more group is better than a fact or two from each of many.
    ordered = chain(*zip_longest(*queues), *(members[label] for label in usable[len(taken) :]))
    turns = {fact: turn for turn, fact in enumerate(dict.fromkeys(ordered))}
    return sorted(facts, key=lambda fact: turns.get(fact, float("inf")))


def _about(fact: tr.Fact) -> tuple[str, str]:
    return fact.subject, fact.object
