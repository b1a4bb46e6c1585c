"""Find a model's runs in a store, from a description of the model that can be kept when the model is gone."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.store.files import stored_in
from trace_remote.store.run import Run

if TYPE_CHECKING:
    from trace_remote.experiments.measurement import Measurement
    from trace_remote.witness import Witness


@dataclass(frozen=True)
class RunFinder:
    """Its attributes are those of a `Model`."""

    name: str
    identity: dict[str, Any]
    splitting: list[int]
    witness: Witness | None

    def find(
        self,
        experiment: Measurement,
        store: str | os.PathLike,
        is_reproduced: Callable[[Run], bool] = lambda run: False,
    ) -> Run:
        """The run with this experiment's settings that is free, or was begun by a model which answers as this one.

        Results that were stored with no witness count only if `is_reproduced`, which takes the model itself.
        """

        def run_of(variant: dict[str, Any]) -> Run:
            return Run.of(Path(store), experiment.name, self.name, self.identity | experiment.settings() | variant)

        def fits_unsigned(variant: dict[str, Any]) -> bool:
            return not self.stored_ids(run := run_of(variant)) or is_reproduced(run)

        run_of({}).require_splitting(self.splitting)
        return run_of(self.witness.variant(lambda v: run_of(v).folder, fits_unsigned) if self.witness else {})

    def stored_ids(self, run: Run) -> set[str]:
        """The facts that the run holds, once damaged files have been set aside."""
        return run.begin(self.splitting) if stored_in(run.folder) else set()
