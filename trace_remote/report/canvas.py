"""Where figures are drawn: on the caller's axes, or on a new figure that fits a paper's column or page."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.errors import TraceError

type Ax = Axes | Sequence[Axes] | np.ndarray | None

COLUMN, PAGE, TALLEST = 3.3, 7.0, 9.0  # inches
FONT_SIZE = 7
_STYLE: Any = {
    **dict.fromkeys(("font.size", "axes.labelsize", "legend.fontsize"), FONT_SIZE),
    **dict.fromkeys(("axes.titlesize", "figure.titlesize"), FONT_SIZE + 0.5),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    "axes.titlepad": 3,
    "hatch.linewidth": 0.4,
    "lines.linewidth": 1.1,
}
_LINE = 0.14  # of the title, in inches
_CHARACTERS = 14  # of the title, in an inch


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been imported."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130)
        return image.getvalue()


@dataclass(frozen=True)
class Canvas:
    figure: Figure
    panels: list[Axes]
    is_new: bool

    def legend(self, *, is_filled: bool = False) -> None:
        """Of all that the panels have labelled. On a caller's figure it belongs to the first of the lent axes.

        Args:
            is_filled: The panels have no room for it, as heat maps don't.
        """
        labelled = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in self.panels)
        handles = {label: handle for pairs in labelled for handle, label in pairs}
        if not handles:
            return
        fit: dict[str, Any] = {"frameon": False}
        if not self.is_new:
            fit |= {"loc": "lower left", "bbox_to_anchor": (0, 1.12), "fontsize": "small"} if is_filled else {}
            self.panels[0].legend(handles.values(), handles.keys(), **fit)
            return
        widths = [0.3 + 0.054 * len(label) for label in handles]
        fitting = (
            count
            for count in range(len(widths), 0, -1)
            if sum(map(max, np.array_split(widths, count))) <= self.figure.get_figwidth()
        )
        fit |= {"handlelength": 1.6, "columnspacing": 0.8, "handletextpad": 0.4, "borderpad": 0, "labelspacing": 0.3}
        fit["loc"] = "outside lower center" if self.figure.get_layout_engine() else "lower center"
        self.figure.legend(handles.values(), handles.keys(), ncols=next(fitting, 1), **fit)


def lent_axes(ax: Ax, count: int) -> list[Axes]:
    """The caller's axes, row by row."""
    panels = list(np.asarray(ax, dtype=object).flat)
    wanted = "one Axes" if count == 1 else f"{count} Axes, such as those of plt.subplots(1, {count})"
    if not all(isinstance(axes, Axes) for axes in panels):
        raise TraceError(f"ax is a {type(ax).__name__}: give {wanted}.")
    if len(panels) != count:
        raise TraceError(f"This figure has {count} panel{'s' * (count > 1)}, and ax has {len(panels)}: give {wanted}.")
    return panels


@contextmanager
def canvas(
    ax: Ax,
    title: str,
    size: tuple[float, float],
    count: int = 1,
    *,
    columns: int = 0,
    margins: tuple[float, float, float, float] | None = None,
    **grid: Any,
) -> Iterator[Canvas]:
    """`count` panels to draw on. Only a new figure gets the title, the size and this package's fonts.

    Args:
        size: The width, and the height below the title, in inches.
        margins: Left, top, bottom, and between rows, in inches. Without them the layout is fitted, which takes many
            seconds for dozens of panels.
    """
    if ax is not None:
        panels = lent_axes(ax, count)
        yield Canvas(panels[0].figure.figure, panels, False)  # the second `figure` leaves a subfigure
        return
    lines = [
        line for part in title.rsplit("\n", 1) for line in textwrap.wrap(part, int(_CHARACTERS * size[0]), max_lines=7)
    ]
    columns = columns or count
    width, height, rows = size[0], size[1] + _LINE * len(lines), -(-count // columns)
    if margins:
        left, top, bottom, gap = margins
        panel_height = (size[1] - top - bottom - gap * (rows - 1)) / rows
        grid |= {"left": left / width, "right": 1 - 0.12 / width, "top": (size[1] - top) / height}
        grid |= {"bottom": bottom / height, "hspace": gap / panel_height, "wspace": 0.14}
    with matplotlib.rc_context(_STYLE):
        figure = _NotebookFigure(figsize=(width, height), dpi=200)
        figure.set_layout_engine("none" if margins else "constrained")
        height_of_title = {"y": 1 - 0.04 / height} if margins else {}
        figure.suptitle("\n".join(lines), x=0.01, ha="left", fontweight="bold", parse_math=False, **height_of_title)
        cells = figure.add_gridspec(rows, columns, **grid)
        panels = [figure.add_subplot(cells[divmod(index, columns)]) for index in range(count)]
        for axes in panels:
            axes.spines[["top", "right"]].set_visible(False)
        yield Canvas(figure, panels, True)
        for part in [*figure.axes, *(inset for panel in panels for inset in panel.child_axes)]:
            part.tick_params(labelsize=FONT_SIZE, length=2, pad=2)  # ticks are made later, outside this style
