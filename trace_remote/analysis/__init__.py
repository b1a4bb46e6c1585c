"""Numbers from stored results: xarray in, xarray out, and no language model."""

from trace_remote.analysis.objects import objects_rate
from trace_remote.analysis.restoration import ROLES, aie, effects, gini, role_effects, weakly_corrupted
from trace_remote.analysis.severing import drop_rate, severed_aie
from trace_remote.analysis.words import similarity

__all__ = [
    "ROLES",
    "aie",
    "drop_rate",
    "effects",
    "gini",
    "objects_rate",
    "role_effects",
    "severed_aie",
    "similarity",
    "weakly_corrupted",
]
