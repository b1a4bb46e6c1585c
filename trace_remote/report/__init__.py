"""Figures, and the HTML page that gathers them."""

from trace_remote.report.figures import (
    drop_rate_table,
    gini_bars,
    objects_rate_curves,
    restoration_maps,
    severing_bars,
)
from trace_remote.report.page import write

__all__ = ["drop_rate_table", "gini_bars", "objects_rate_curves", "restoration_maps", "severing_bars", "write"]
