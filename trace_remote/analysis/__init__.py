"""Numbers from stored results: xarray in, xarray out, and no language model."""

from trace_remote.analysis.attention import edge_effects, head_effects
from trace_remote.analysis.consistency import consistency_scores, inconsistent_facts
from trace_remote.analysis.controls import control_differences, control_effects
from trace_remote.analysis.early import early_effects, varied_effects
from trace_remote.analysis.edits import edit_scores
from trace_remote.analysis.groups import grouped
from trace_remote.analysis.measure import is_measured, measure_of
from trace_remote.analysis.objects import fact_rates, objects_rate
from trace_remote.analysis.pairs import pair_effects, pair_scores, strongest_sites
from trace_remote.analysis.peaks import peaks
from trace_remote.analysis.precision import margin_of_error
from trace_remote.analysis.recall import recall_shares, share_differences
from trace_remote.analysis.restoration import ROLES, aie, effects, gini, role_effects, weakly_corrupted
from trace_remote.analysis.sequence import sequence_scores
from trace_remote.analysis.severing import drop_rate, severed_aie
from trace_remote.analysis.share_verdicts import robustness
from trace_remote.analysis.verdicts import verdicts
from trace_remote.analysis.words import similarity

__all__ = [
    "ROLES",
    "aie",
    "consistency_scores",
    "control_differences",
    "control_effects",
    "drop_rate",
    "early_effects",
    "edge_effects",
    "edit_scores",
    "effects",
    "fact_rates",
    "gini",
    "grouped",
    "head_effects",
    "inconsistent_facts",
    "is_measured",
    "margin_of_error",
    "measure_of",
    "objects_rate",
    "pair_effects",
    "pair_scores",
    "peaks",
    "recall_shares",
    "robustness",
    "role_effects",
    "sequence_scores",
    "severed_aie",
    "share_differences",
    "similarity",
    "strongest_sites",
    "varied_effects",
    "verdicts",
    "weakly_corrupted",
]
