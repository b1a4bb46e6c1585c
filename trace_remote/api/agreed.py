"""The verdicts on which facts a model knows, as all the processes of a study share them.

Two GPUs can round a near tie differently. Each shard takes every N-th known fact, so one differing verdict would leave
facts undone. So a verdict counts only once it is in the run's ledger, where the first to be entered holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from trace_remote.experiments.lead_in_rules import LeadIn
from trace_remote.store.ledger import Ledger
from trace_remote.store.run import Run
from trace_remote.store.schema import Record


class AgreedVerdicts:
    """Without a run there is nobody to agree with, and each verdict holds as it comes."""

    def __init__(self, run: Run | None) -> None:
        self._ledger = Ledger(run.folder, "verdicts") if run else None
        self.records: dict[str, Record] = {}
        self.lead_ins: dict[str, LeadIn] = {}
        """Those on which the verdicts rest, by their keys."""
        self._catch_up()

    def add(self, records: dict[str, Record], lead_ins: Mapping[str, LeadIn]) -> None:
        """Afterwards each of these facts has a verdict: this one, or one that another process entered first."""
        if self._ledger is None:
            self.records |= records
            return
        while new := {fact_id: _plain(record) for fact_id, record in records.items() if fact_id not in self.records}:
            unnoted = {key: lead_in for key, lead_in in lead_ins.items() if key not in self.lead_ins}
            self._ledger.propose({"records": new, "lead_ins": unnoted})
            self._catch_up()

    def _catch_up(self) -> None:
        for entry in self._ledger.unread() if self._ledger else ():
            self.records |= {fact_id: _typed(record) for fact_id, record in entry["records"].items()}
            self.lead_ins |= {key: LeadIn(*fields) for key, fields in entry["lead_ins"].items()}


def _plain(record: Record) -> dict[str, Any]:
    return record | {"tokens": list(record["tokens"]), "p_clean": float(record["p_clean"])}


def _typed(record: dict[str, Any]) -> Record:
    return record | {"tokens": np.array(record["tokens"], dtype=object), "p_clean": np.float32(record["p_clean"])}
