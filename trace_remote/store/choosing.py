"""Which runs of a store the keywords of `open_store` choose."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trace_remote.errors import TraceError
from trace_remote.store.run import Run

log = logging.getLogger(__name__)

NONE = "none"
"""Stands for a setting that a run lacks."""
_DEFAULTS = {"score": "probability", "corruption": "noise", "direction": "denoise"}
"""Of the settings that a run records only if they are otherwise."""
_OPTIONAL = ("adapter", "state", "attention", "chat", "lead_in", "edits", "edited_weights")
_OF_THE_MODEL = ("backend", "weights", "dtype", "quantize", "tokenizer", "bos", "modules", *_OPTIONAL)
_AS_WRITTEN = ("evaluation", "consistency")
"""Lead-ins have no bearing on these."""
_OF_THE_NOISE = {"noise", "samples", "seed", "shared"}


def choose(runs: list[Run], where: Mapping[str, Any]) -> list[Run]:
    """The runs that pass every filter. The runs of models that are left out have no say in the others."""
    for name, by in (("model", _by_model), ("run", _by_id)):
        if name in where:
            runs = by(runs, [str(value) for value in _listed(where[name])])
    passing = [_by_setting(runs, name, wanted) for name, wanted in where.items() if name not in ("model", "run")]
    chosen = [run for run in runs if all(run in passed for passed in passing)]
    filters = ", ".join(f"{name}={_shown(wanted)}" for name, wanted in where.items())
    if not chosen:
        raise TraceError(f"No run has all of {filters}: `trace-remote list` shows their settings.")
    if lost := sorted({_place(run) for run in runs} - {_place(run) for run in chosen}):
        log.info("Left out by %s: %s.", filters, ", ".join(f"{experiment} of {model}" for experiment, model in lost))
    return chosen


def without_superseded(runs: list[Run]) -> list[Run]:
    """A selection that records its `rule` takes the place of the same model's selection from before rules."""

    def supersedes(new: Run, old: Run) -> bool:
        is_newer = new.experiment == "selection" and "rule" in new.settings and "rule" not in old.settings
        return is_newer and _place(new) == _place(old) and old.settings.items() <= new.settings.items()

    return [run for run in runs if not any(supersedes(other, run) for other in runs)]


def _place(run: Run) -> tuple[str, str]:
    """Runs in one place are rivals: a dataset can hold only one of them."""
    return run.experiment, run.model


def _by_model(runs: list[Run], wanted: list[str]) -> list[Run]:
    labels = {label for run in runs for label in _model_names(run)}
    chosen: set[str] = set()
    for name in wanted:
        found = {name} & labels or {label for label in labels if label.lower() == name.lower()}
        if not found:
            raise _no_run("model", name, labels)
        chosen |= found
    return [run for run in runs if chosen & _model_names(run)]


def _model_names(run: Run) -> set[str]:
    """Its label. An evaluation is a model before and after an edit, so it also goes by that model's name."""
    if run.experiment != "evaluation":
        return {run.model}
    before = run.model.rpartition(" + ")[0] if "method" in run.settings else run.model
    edits = "".join(f" + {edit}" for edit in run.settings.get("edits", "").split(", ") if edit)
    return {run.model, before, before.removesuffix(edits)}


def _by_id(runs: list[Run], wanted: list[str]) -> list[Run]:
    ids = {run.id for run in runs}
    if unknown := [name for name in wanted if name.lower() not in ids]:
        raise _no_run("run", unknown[0], ids)
    matching = [run for run in runs if run.id in map(str.lower, wanted)]
    places = {_place(run) for run in matching}
    return [run for run in runs if run in matching or _place(run) not in places]


def _by_setting(runs: list[Run], key: str, wanted: Any) -> list[Run]:
    experiment, _, name = key.rpartition(".")
    if any(key in run.settings for run in runs):
        experiment, name = "", key
    asked = [run for run in runs if experiment in ("", run.experiment)]
    asked = [run for run in asked if name != "lead_in" or run.experiment not in _AS_WRITTEN]
    having = {run.experiment for run in asked if name in run.settings}
    held = {
        run: run.settings.get(name, _DEFAULTS.get(name, NONE))
        for run in asked
        if name in _OPTIONAL or run.experiment in having
    }
    matching = _matching(held, wanted)
    if not matching:
        raise _no_run(key, _shown(wanted), map(str, held.values()))
    meanings = {meaning for run in matching for meaning in _meanings(run, name)}
    models = {(run.model, meaning) for run in matching for meaning in _meanings(run, name)}

    def is_excluded(run: Run) -> bool:
        if name in run.settings:
            return bool(meanings & _meanings(run, name))
        # Without the setting it is excluded only as a rival: the unedited model stays beside `method="rome"`.
        return any((run.model, meaning) in models for meaning in _meanings(run, name))

    return [run for run in runs if run in matching or run not in held or not is_excluded(run)]


def _meanings(run: Run, name: str) -> set[tuple[str, str]]:
    """Runs mean the same by a setting if these overlap: restoration's `positions` is not knockout's."""
    is_common = name in _OF_THE_MODEL or (name in _OF_THE_NOISE and run.settings.keys() >= _OF_THE_NOISE)
    return {(run.experiment, name), ("", name)} if is_common else {(run.experiment, name)}


def _matching(held: Mapping[Run, Any], wanted: Any) -> list[Run]:
    """A list is the setting's whole value where a run has that, and otherwise means any of its items."""
    values = _listed(wanted)
    if not any(isinstance(value, str) for value in values):
        whole = [run for run, stored in held.items() if isinstance(stored, list) and _equals(stored, values)]
        if whole:
            return whole
    return [run for run, stored in held.items() if any(_equals(stored, value) for value in values)]


def _equals(stored: Any, value: Any) -> bool:
    if not isinstance(stored, list):
        return _spelling(stored) == _spelling(value)
    ours, theirs = (re.findall(r"""[^\s,'"\[\]()]+""", str(_listed(each))) for each in (stored, value))
    # The order of layers means nothing, but that of an own experiment's list may.
    order = sorted if ours == sorted(ours, key=lambda item: (len(item), item)) else list
    return order(map(_spelling, ours)) == order(map(_spelling, theirs))


def _spelling(value: Any) -> str:
    """So that a value typed on the command line equals the stored one."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        if len(text) < 12:  # a checksum can look like a number
            return repr(float(text)).removesuffix(".0")
    return text


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _shown(wanted: Any) -> str:
    values = _listed(wanted)
    return " or ".join(values) if all(isinstance(value, str) for value in values) else str(wanted)


def _no_run(name: str, wanted: str, choices: Iterable[str]) -> TraceError:
    listed = ", ".join(sorted(set(choices)))
    hint = f"choose from {listed}" if listed else "`trace-remote list` shows their settings"
    return TraceError(f"No run has {name}={wanted}: {hint}.")
