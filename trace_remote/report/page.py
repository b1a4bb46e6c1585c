"""One HTML page that holds every figure, with the settings and facts behind them."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from trace_remote.analysis.inputs import MEASURED, Results, by_experiment, dataset_of, holds
from trace_remote.errors import TraceError
from trace_remote.report.gallery import Gallery
from trace_remote.report.sections import sections
from trace_remote.store.sharing import make_folder, taking_turns
from trace_remote.writing import replacing


def write(
    results: Results,
    folder: str | os.PathLike,
    *,
    corpus: Any = None,
    k: int = 50,
    threshold: float = 0.7,
    say: Callable[[str], None] = lambda sentence: None,
    show_scores: Callable[[list[list[str]]], None] = lambda rows: None,
) -> Path:
    """Write `index.html`, which stands alone, and each figure as PNG and PDF. Returns the page's path.

    `results` is a store, an experiment's dataset, or a dict of datasets by their experiments' names. The other
    arguments are those of `analysis.objects_rate`. `say` is given each sentence of the page's answer,
    and `show_scores` the rows of its table of edits.
    """
    results = by_experiment(results)
    # With only some facts in view, an experiment may have none.
    datasets = {name: dataset for name in results if name != "patching" and (dataset := results.get(name)) is not None}
    if not datasets.keys() - {"selection"} and set(results) - {"selection", "patching"}:
        raise TraceError("None of the chosen facts is in the store: choose others.")
    for name, dataset in datasets.items():
        if name in MEASURED:
            dataset_of(dataset, name, variable="objects_rate" if holds(dataset, "objects_rate") else "")
        elif not holds(dataset, "n_tokens", "metadata"):
            raise TraceError(
                f"{name!r} is no experiment's dataset: pass a store, or a dict like {{'restoration': ...}}."
            )
        elif known := [
            own for own, variable in MEASURED.items() if variable in dataset and own == dataset.attrs.get("experiment")
        ]:
            raise TraceError(f"The report finds a dataset by its experiment's name: write {known[0]!r} for {name!r}.")
        if "model" not in dataset.dims:
            raise TraceError("The report needs the model dimension: select with a list, as in .sel(model=[name]).")
    folder = Path(folder).expanduser()
    if any(run.folder.parent.parent == folder.parent for run in getattr(results, "runs", ())):
        make_folder(folder, folder.parent)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with taking_turns(folder / ".lock"):  # shards that end together each write it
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
