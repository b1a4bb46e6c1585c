"""A witness is what a model answers to a fixed text. It tells apart models that no list of settings does.

Rounding differs between machines, so witnesses can't be hashed into a name. Each folder of results keeps the witness
of the model that began it, and a model that answers otherwise moves on to the next folder.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trace_remote.errors import require_known_format
from trace_remote.writing import replacing

FILE = "witness.json"
FORMAT_VERSION = 1
ROUNDING = {"float16": 0.05, "bfloat16": 0.3}
"""How far two machines' log-probabilities may lie apart on average, in half precision."""
EXACT = 2e-4
"""The same in float32, and on one machine in any precision."""


@dataclass(frozen=True)
class Witness:
    log_p: list[float]
    rounding: float
    machine: str = ""
    """All that decides how it is rounded. Empty if the model does not round the same way twice."""

    @classmethod
    def of(cls, log_p: list[float], dtype: str, machine: str = "") -> Witness:
        return cls(log_p, ROUNDING.get(dtype, EXACT), machine)

    def agrees_with(self, log_p: list[float], machine: str | None = None) -> bool:
        allowed = EXACT if machine and machine == self.machine else self.rounding
        return len(log_p) == len(self.log_p) and bool(np.abs(np.subtract(log_p, self.log_p)).mean() <= allowed)

    def sign(self, folder: Path) -> None:
        """Claim the folder, unless it has been claimed."""
        if _read(folder) is None:
            with replacing(folder / FILE) as scratch:
                scratch.write_text(
                    json.dumps({"format_version": FORMAT_VERSION, "machine": self.machine, "log_p": self.log_p})
                )

    def variant(
        self,
        folder_of: Callable[[dict[str, Any]], Path],
        fits_unsigned: Callable[[dict[str, Any]], bool] = lambda variant: True,
    ) -> dict[str, Any]:
        """The setting to add so as to reach the first folder that is this model's, or free: as a rule, none."""
        for number in itertools.count(1):
            variant = {"variant": number} if number > 1 else {}
            signed = _read(folder_of(variant))
            if fits_unsigned(variant) if signed is None else self.agrees_with(*signed):
                break
        return variant


def _read(folder: Path) -> tuple[list[float], str] | None:
    with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        stored = json.loads((folder / FILE).read_bytes())
        require_known_format(stored["format_version"], FORMAT_VERSION, folder / FILE)
        return stored["log_p"], stored.get("machine", "")
    return None
