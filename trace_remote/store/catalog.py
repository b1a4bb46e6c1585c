"""A store seen from outside: its runs, and for each experiment one Dataset of all its models."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError
from trace_remote.store import files
from trace_remote.store.choosing import NONE, choose, without_superseded
from trace_remote.store.export_reader import exported_runs
from trace_remote.store.finding import Wanted
from trace_remote.store.forms import labels_of
from trace_remote.store.run import Run

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)


class Store(Mapping[str, "xr.Dataset"]):
    """Stored results, as a mapping from each experiment's name to one xarray Dataset. Get one from `open_store`.

    A run is one experiment on one model with one set of settings. An experiment's dataset joins the runs of all
    models, and its numbers are read only when you use them. `a | b` has the runs and facts of both stores.

    Runs that are stored under one model's name, and differ only in its revision, chat template or adapter, get labels
    of their own, such as "MODEL@1a2b3c4" and "MODEL+chat".

    Args:
        runs: The runs to show, each with the ids of the facts to show, or None for all its facts.

    Examples:
        >>> "restoration" in store
        True
        >>> store["restoration"].sizes["prompt"]
        6
    """

    def __init__(self, runs: Mapping[Run, Collection[str] | None]) -> None:
        self._facts = dict(runs)
        """The ids of the facts in view in each run; None for all."""

    @property
    def runs(self) -> list[Run]:
        """The runs in view. Each has an `id`, an `experiment`, a `model`, its `settings` and its `folder`."""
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
            ours = joined.get(run, ())
            joined[run] = None if ours is None or ids is None else {*ours, *ids}
        return Store(joined)

    def __repr__(self) -> str:
        return f"<Store of {', '.join(self) or 'nothing'}: {len(self._facts)} runs>"

    def __getitem__(self, experiment: str) -> xr.Dataset:
        from trace_remote.store.schema import join_models, relabelled

        datasets = {run: self.dataset(run) for run in self._facts if run.experiment == experiment}
        found = {run: dataset for run, dataset in datasets.items() if dataset is not None}
        found = {run: found[run] for run in without_superseded(list(found))}
        if not found:
            raise KeyError(f"The store has no {experiment} results; it has {', '.join(self) or 'none'}.")
        labels = self._labels
        for model in {labels[run] for run in found}:
            rivals = [run for run in found if labels[run] == model]
            # A run of `M --chat` and one of `M+chat` may be the same but for their facts.
            are_one = all(run.settings == rivals[0].settings for run in rivals)
            if not are_one or len({run.model for run in rivals}) < len(rivals):
                choices = "; ".join(f"run={run.id} ({self.differences(run)})" for run in rivals)
                raise TraceError(
                    f"{model} has {len(rivals)} {experiment} runs: {choices}. Choose one by any of these, as in "
                    f"open_store(..., run={rivals[0].id!r}) or --where run={rivals[0].id}."
                )
        names = [run.model for run in found]
        ordered = sorted(found, key=lambda run: (names.index(run.model), labels[run]))
        return join_models([relabelled(found[run], labels[run]) for run in ordered])

    @cached_property
    def _labels(self) -> dict[Run, str]:
        return labels_of(self._facts)

    def dataset(self, run: Run) -> xr.Dataset | None:
        """Read one run by itself.

        Args:
            run: One of `runs`.

        Returns:
            The run's results for the facts in view, read lazily; None if it has none of them.

        Examples:
            >>> store.dataset(store.runs[0]).sizes["model"]
            1
        """
        dataset, ids = run.dataset(), self._facts[run]
        if dataset is None or ids is None:
            return dataset
        wanted = dataset.indexes["prompt"].isin(list(ids))
        if not wanted.any():
            return None
        dataset = dataset if wanted.all() else dataset.isel(prompt=wanted)
        return dataset.isel(position=slice(max(1, int(dataset.n_tokens.max()))))

    def only(self, facts: Iterable[Any]) -> Store:
        """Narrow the view to some facts.

        A fact is found whatever its relation is called, and under any of its aliases. The evaluations of edits of that
        fact are found with it.

        Args:
            facts: Facts, edit requests, pairs or their ids.

        Returns:
            A store with the same runs, which shows only these facts. No file is changed.

        Examples:
            >>> store.only(facts[:2])["restoration"].sizes["prompt"]
            2
        """
        listed = list(facts) if isinstance(facts, Iterable) and not isinstance(facts, str) else [facts]
        listed = [getattr(fact, "id", fact) if hasattr(fact, "foil") else fact for fact in listed]  # pairs go by id
        if not all(isinstance(fact, str) or hasattr(fact, "subject_span") for fact in listed):
            raise TraceError("Give facts, edit requests or their ids, as in store.only(tr.read_facts(FILE)).")
        ids, given = {fact for fact in listed if isinstance(fact, str)}, [f for f in listed if not isinstance(f, str)]
        wanted, in_view = Wanted(given), {}
        for run, seen in self._facts.items():
            dataset = self.dataset(run) if given else None
            found = ids if dataset is None else ids | wanted.ids_in(dataset)
            in_view[run] = found if seen is None else found & set(seen)
        return Store(in_view)

    def export(self, path: str | os.PathLike, *, experiments: Collection[str] = (), overwrite: bool = False) -> Path:
        """Write the results in view as one file.

        Args:
            path: The file. A .csv file has a row for each measured value; a .nc file can be opened by `open_store`.
            experiments: The names of the experiments to write. The default is all of them.
            overwrite: Replace the file if it exists.

        Returns:
            The file's path.

        Examples:
            >>> file = store.export("severing.nc", experiments=["severing"])
            >>> list(tr.open_store(file))
            ['severing']
        """
        from trace_remote.store.export_writer import export

        experiments = [experiments] if isinstance(experiments, str) else experiments
        if unknown := sorted(set(experiments) - set(self)):
            raise TraceError(f"The store has no {unknown[0]} results: choose from {', '.join(self)}.")
        runs = ((run, self.dataset(run)) for run in self._facts if not experiments or run.experiment in experiments)
        return export(
            ((run, dataset) for run, dataset in runs if dataset is not None), Path(path).expanduser(), overwrite
        )

    def differences(self, run: Run) -> str:
        """Say what tells a run from the other runs of the same experiment and model.

        Args:
            run: One of `runs`.

        Returns:
            The run's values of the settings that differ, as in "window=5, seed=1"; empty if there is no other run.

        Examples:
            >>> store.differences(store.runs[0])
            ''
        """
        rivals = [other for other in self._facts if (other.experiment, other.model) == (run.experiment, run.model)]
        names = dict.fromkeys(name for rival in (run, *rivals) for name in rival.settings)
        return ", ".join(
            f"{name}={run.settings.get(name, NONE)}"
            for name in names
            if any(rival.settings.get(name) != run.settings.get(name) for rival in rivals)
        )


def open_store(path: str | os.PathLike = "store", /, **where: Any) -> Store:
    """Open stored results, without reading their numbers yet.

    Args:
        path: The folder of a store, or a .nc file that `Store.export` wrote.
        **where: Filters that choose among runs, by `model`, by `run` (its id) or by any setting. A list means any of
            its values, and "none" means the runs that lack the setting. A setting of the model or of the noise
            filters every experiment. Any other setting filters only the experiments in which some run has that
            value. To filter one experiment alone, put its name first: `**{"knockout.positions": "all"}`.

    Returns:
        The runs that pass every filter.

    Raises:
        TraceError: If there are no results there, or none that pass.

    Examples:
        >>> for samples in (1, 2):
        ...     _ = tr.sever(model, fact, noise=tr.Noise(samples=samples), store="store")
        >>> len(tr.open_store("store").runs), len(tr.open_store("store", samples=2).runs)
        (2, 1)
    """
    path = Path(path).expanduser()
    try:
        runs = exported_runs(path) if path.is_file() else _runs_in(path)
    except PermissionError as error:
        raise files.unreadable(Path(error.filename or path), error) from error
    if not runs:
        raise TraceError(f"There are no results in {path}: run `trace-remote study MODEL`, or name another store.")
    return Store(dict.fromkeys(choose(runs, where)))


def _runs_in(store: Path) -> list[Run]:
    folders = (folder for experiment in _folders_in(store) for folder in _folders_in(experiment))
    return [Run.at(folder) for folder in folders if (folder / "run.json").exists() and files.stored_in(folder)]


def _folders_in(parent: Path) -> Iterator[Path]:
    """Another user's private folder is named, since it may hold results, but it does not close the store."""
    try:
        folders = sorted(path for path in parent.iterdir() if not path.name.startswith(".") and path.is_dir())
    except FileNotFoundError, NotADirectoryError:
        return
    for folder in folders:
        if os.access(folder, os.R_OK | os.X_OK):
            yield folder
        else:
            log.warning("%s is left out: ask its owner to let you read it.", folder)
