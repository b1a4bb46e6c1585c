"""Figures, and the HTML page that gathers them."""

from trace_remote.report.attention import edge_curves, head_map
from trace_remote.report.comparison import (
    objects_rate_grid,
    restoration_grid,
    robustness_panel,
    severing_grid,
    share_intervals,
    total_effects,
)
from trace_remote.report.controls import control_intervals, single_layer_curves
from trace_remote.report.figures import (
    drop_rate_table,
    edit_score_bars,
    fact_maps,
    gini_bars,
    objects_rate_curves,
    restoration_maps,
    severing_bars,
)
from trace_remote.report.page import write
from trace_remote.report.pairs import pair_maps
from trace_remote.report.sequence import sequence_curves, sequence_rows
from trace_remote.report.tables import consistency_rows, edit_score_rows, subject_token_rows

__all__ = [
    "consistency_rows",
    "control_intervals",
    "drop_rate_table",
    "edge_curves",
    "edit_score_bars",
    "edit_score_rows",
    "fact_maps",
    "gini_bars",
    "head_map",
    "objects_rate_curves",
    "objects_rate_grid",
    "pair_maps",
    "restoration_grid",
    "restoration_maps",
    "robustness_panel",
    "sequence_curves",
    "sequence_rows",
    "severing_bars",
    "severing_grid",
    "share_intervals",
    "single_layer_curves",
    "subject_token_rows",
    "total_effects",
    "write",
]
