"""The editing methods, one in each file. A new one joins `METHODS`, and the command then knows it by its name."""

from trace_remote.editing.methods.alphaedit import AlphaEdit
from trace_remote.editing.methods.bounded_fine_tuning import BoundedFineTuning
from trace_remote.editing.methods.fine_tuning import FineTuning
from trace_remote.editing.methods.memit import Memit
from trace_remote.editing.methods.method import Method
from trace_remote.editing.methods.rome import Rome

__all__ = ["METHODS", "AlphaEdit", "BoundedFineTuning", "FineTuning", "Memit", "Method", "Rome"]

METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (Rome, Memit, FineTuning, BoundedFineTuning, AlphaEdit)}
