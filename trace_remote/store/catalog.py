"""A store seen from outside: its runs, and for each experiment one Dataset of all its models."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError
from trace_remote.store.exported import exported_runs
from trace_remote.store.run import Run

if TYPE_CHECKING:
    import xarray as xr


class Store(Mapping[str, "xr.Dataset"]):
    """Maps each experiment's name, such as "restoration", to a lazy dataset."""

    def __init__(self, runs: Mapping[Run, Collection[str] | None]) -> None:
        self._facts = dict(runs)
        """The ids of the facts in view in each run; None for all."""

    @property
    def runs(self) -> list[Run]:
        return list(self._facts)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(run.experiment for run in self._facts))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, experiment: object) -> bool:
        return any(run.experiment == experiment for run in self._facts)

    def __or__(self, other: Store) -> Store:
        joined = dict(self._facts)
        for run, ids in other._facts.items():
            own = joined.get(run, ())
            joined[run] = None if own is None or ids is None else {*own, *ids}
        return Store(joined)

    def __repr__(self) -> str:
        return f"<Store of {', '.join(self) or 'nothing'}: {len(self._facts)} runs>"

    def __getitem__(self, experiment: str) -> xr.Dataset:
        from trace_remote.store.schema import join_models

        datasets = {run: self.dataset(run) for run in self._facts if run.experiment == experiment}
        found = {run: dataset for run, dataset in datasets.items() if dataset is not None}
        if not found:
            raise KeyError(f"The store has no {experiment} results; it has {', '.join(self) or 'none'}.")
        for model in {run.model for run in found}:
            rivals = [run for run in found if run.model == model]
            if len(rivals) > 1:
                choices = "; ".join(f"run={run.id} ({self.differences(run)})" for run in rivals)
                raise TraceError(
                    f"{model} has {len(rivals)} {experiment} runs: {choices}. Choose one by any of these, as in "
                    f"open_store(..., run={rivals[0].id!r}) or --where run={rivals[0].id}."
                )
        return join_models(list(found.values()))

    def dataset(self, run: Run) -> xr.Dataset | None:
        """The facts in view of one run; None if there are none."""
        dataset, ids = run.dataset(), self._facts[run]
        if dataset is None or ids is None:
            return dataset
        wanted = dataset.indexes["prompt"].isin(list(ids))
        if not wanted.any():
            return None
        dataset = dataset if wanted.all() else dataset.isel(prompt=wanted)
        return dataset.isel(position=slice(max(1, int(dataset.n_tokens.max()))))

    def only(self, ids: Collection[str]) -> Store:
        """The same runs, with only the facts that have these ids."""
        return Store({run: set(ids) if seen is None else set(ids) & set(seen) for run, seen in self._facts.items()})

    def export(self, path: str | os.PathLike, experiments: Collection[str] = (), overwrite: bool = False) -> Path:
        """Write every run in view, or those of some experiments, as one .csv or .nc file. `open_store` opens .nc."""
        from trace_remote.store.export import export

        experiments = [experiments] if isinstance(experiments, str) else experiments
        if unknown := sorted(set(experiments) - set(self)):
            raise TraceError(f"The store has no {unknown[0]} results: choose from {', '.join(self)}.")
        runs = ((run, self.dataset(run)) for run in self._facts if not experiments or run.experiment in experiments)
        return export(((run, own) for run, own in runs if own is not None), Path(path).expanduser(), overwrite)

    def differences(self, run: Run) -> str:
        """The settings that tell `run` from the other runs of its experiment and model."""
        rivals = [other for other in self._facts if (other.experiment, other.model) == (run.experiment, run.model)]
        return ", ".join(
            f"{name}={value}"
            for name, value in run.settings.items()
            if any(rival.settings.get(name) != value for rival in rivals)
        )


def open_store(path: str | os.PathLike = "store", /, **where: Any) -> Store:
    """Open a store, or an exported .nc file, without reading its measurements.

    Keywords choose among runs by `model`, `run` or any setting; a list means any of its values. A setting leaves
    the experiments that don't have it alone, and a run's id the runs that are not its rivals.

    >>> open_store("store", window=10)["restoration"].p_restored.sel(module="mlp", layer=5)  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    folders = sorted(description.parent for description in path.glob("*/*/run.json"))
    runs = exported_runs(path) if path.is_file() else [Run.at(folder) for folder in folders if any(folder.glob("*.nc"))]
    if not runs:
        raise TraceError(f"There are no results in {path}: run `trace-remote study MODEL`, or name another store.")
    chosen = runs
    for name, wanted in where.items():
        values = {_spelling(value) for value in (wanted if isinstance(wanted, list | tuple | set) else [wanted])}
        held = {run: {"model": run.model, "run": run.id, **run.settings}.get(name) for run in runs}
        matching = [run for run in runs if held[run] is not None and _spelling(held[run]) in values]
        if not matching:
            choices = sorted({str(value) for value in held.values() if value is not None})
            hint = f"choose from {', '.join(choices)}" if choices else "`trace-remote list` shows their settings"
            raise TraceError(f"No run in {path} has {name}={wanted}: {hint}.")
        rivals = {(run.experiment, run.model) for run in matching}
        chosen = [
            run
            for run in chosen
            if run in matching or held[run] is None or (name == "run" and (run.experiment, run.model) not in rivals)
        ]
    return Store(dict.fromkeys(chosen))


def _spelling(value: Any) -> str:
    """So that a value typed on the command line equals the stored one."""
    return str(value).lower().removesuffix(".0")
