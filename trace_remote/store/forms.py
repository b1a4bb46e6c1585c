"""Labels for the forms of a model that are stored under one name: its revisions, its chat form, its adapters."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable

from trace_remote.store.run import Run

_SHORT = 7
_OTHER_CHOICES = ("backend", "dtype", "quantize", "modules", "state", "attention", "edited_weights", "variant")


def labels_of(runs: Iterable[Run]) -> dict[Run, str]:
    """Each run's label along `model`. It is the stored name, unless several forms of the model share that."""
    by_name: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_name[run.model].append(run)
    return {run: label for named in by_name.values() for run, label in _told_apart(named).items()}


def _told_apart(runs: list[Run]) -> dict[Run, str]:
    """Only if the labels can say all that differs in the model. Otherwise the user has to choose among the runs."""
    as_stored = {run: run.model for run in runs}
    experiments = {run.experiment for run in runs}
    if len(experiments) == len(runs) or any(_differ(runs, name) for name in _OTHER_CHOICES):
        return as_stored
    # A chat form has its own `bos` and `lead_in`. Only some experiments record the second.
    plain = [run for run in runs if "chat" not in run.settings]
    alike = ([run for run in plain if run.experiment == experiment] for experiment in experiments)
    if _differ(plain, "bos") or any(_differ(rivals, "lead_in") for rivals in alike):
        return as_stored
    commits = _commits(runs) if _differ(runs, "weights") else {}
    if "" in commits.values() or len(set(commits.values())) < len(commits):
        return as_stored

    def label(run: Run) -> str:
        name, plus, additions = run.model.partition(" + ")
        if commit := commits.get(run.settings.get("weights", "")):
            name += f" on base@{commit}" if "adapter" in run.settings and not plus else f"@{commit}"
        if plain and "chat" in run.settings:
            name += "+chat"
        if "adapter" in run.settings and _differ(runs, "adapter"):
            name += f" + adapter {run.settings['adapter'][:_SHORT]}"
        return name + plus + additions

    return {run: label(run) for run in runs}


def _differ(runs: list[Run], setting: str) -> bool:
    return len({str(run.settings.get(setting)) for run in runs}) > 1


def _commits(runs: list[Run]) -> dict[str, str]:
    """By the weights' checksum, a commit on the Hub that has them; empty for a folder's."""
    commits: dict[str, str] = {}
    for run in runs:
        weights = run.settings.get("weights", "")
        if weights not in commits and (dataset := run.dataset()) is not None:
            commits[weights] = json.loads(dataset.metadata.item()).get("revision", "")[:_SHORT]
    return commits
