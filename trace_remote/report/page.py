"""One HTML page that holds every figure, with the settings and facts behind them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr
from filelock import FileLock

from trace_remote.errors import TraceError
from trace_remote.report.gallery import Gallery
from trace_remote.report.sections import sections
from trace_remote.writing import replacing


def write(
    results: Mapping[str, xr.Dataset],
    folder: str | os.PathLike,
    corpus: Any = None,
    k: int = 50,
    threshold: float = 0.7,
    *,
    say: Callable[[str], None] = lambda sentence: None,
    show_scores: Callable[[list[list[str]]], None] = lambda rows: None,
) -> Path:
    """Write `index.html`, which stands alone, and each figure as PNG and PDF. Returns the page's path.

    `results` is a store, or a dict with datasets by their experiments' names. The other
    arguments are those of `analysis.objects_rate`. `say` is given each sentence of the page's answer,
    and `show_scores` the rows of its table of edits.
    """
    # With only some facts in view, an experiment may have none.
    datasets = {name: dataset for name in results if name != "patching" and (dataset := results.get(name)) is not None}
    if not datasets.keys() - {"selection"} and set(results) - {"selection", "patching"}:
        raise TraceError("None of the chosen facts is in the store: choose others.")
    if any("model" not in dataset.dims for dataset in datasets.values()):
        raise TraceError("The report needs the model dimension: select with a list, as in .sel(model=[name]).")
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # shards that end together each write it
            content = sections(datasets, Gallery(folder), corpus, k, threshold)
            environment = jinja2.Environment(loader=jinja2.PackageLoader("trace_remote.report", ""), autoescape=True)
            page = folder / "index.html"
            with replacing(page) as scratch:
                scratch.write_text(environment.get_template("page.html.jinja").render(content), encoding="utf-8")
    except OSError as error:
        raise TraceError(f"Can't write the report in {folder} ({error.strerror}): name another folder.") from error
    for sentence in content.get("answer", {}).get("sentences", ()):
        say(sentence)
    if "edits" in content:
        show_scores(content["edits"]["rows"])
    return page
