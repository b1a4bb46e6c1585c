"""Saves figures as PNG and PDF, and describes them for the page."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from pathlib import Path

import matplotlib
import xarray as xr
from matplotlib.figure import Figure

from trace_remote.writing import replacing


class Gallery:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: set[str] = set()

    def add(self, name: str, figure: Figure) -> dict[str, str]:
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:120]
        while name.lower() in self.names:
            name += "_"
        self.names.add(name.lower())
        png, pdf = self.folder / f"{name}.png", self.folder / f"{name}.pdf"
        with replacing(png) as scratch:  # not in place, where it may be another user's
            figure.savefig(scratch, format="png")
        figure.set_layout_engine("none")  # it has been fitted once
        # Publishers refuse Type 3 fonts. Without a date, the same results give the same file.
        with matplotlib.rc_context({"pdf.fonttype": 42}), replacing(pdf) as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
        return {
            "name": name,
            "title": figure.get_suptitle(),
            "inches": f"{figure.get_figwidth():g}",
            "png": base64.b64encode(png.read_bytes()).decode(),
            "pdf": base64.b64encode(pdf.read_bytes()).decode(),
        }

    def add_each(self, kind: str, draw: Callable[[xr.Dataset], Figure], result: xr.Dataset) -> list[dict[str, str]]:
        return [self.add(f"{kind}-{model}", draw(result.sel(model=model))) for model in result.model.values]

    def add_all(self, kind: str, one: Callable, several: Callable, result: xr.Dataset) -> list[dict[str, str]]:
        """The figure for one model, or that which sets several side by side."""
        return [self.add(kind, several(result))] if result.sizes["model"] > 1 else self.add_each(kind, one, result)
