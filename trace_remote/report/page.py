"""One HTML page that holds every figure, with the settings and facts behind them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from trace_remote.analysis.inputs import MEASURED, Results, by_experiment, dataset_of, holds, is_result, settings_of
from trace_remote.analysis.pairs import EXPERIMENTS
from trace_remote.errors import TraceError
from trace_remote.report.gallery import Gallery
from trace_remote.report.pair_sections import pair_runs, pair_sections
from trace_remote.report.runs import PATCHED
from trace_remote.report.sections import sections
from trace_remote.store.sharing import make_folder, taking_turns
from trace_remote.writing import replacing

log = logging.getLogger(__name__)

NOT_DRAWN = ("patching", "activations", "position_lens")


class Page(Path):
    """The path of a report's page, which also holds what the page found."""

    sentences: Sequence[str] = ()
    edit_scores: Sequence[Sequence[str]] = ()


def _render(content: dict[str, Any]) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("trace_remote.report", ""), autoescape=True)
    environment.tests["covering_layer_0"] = re.compile(r"layers? 0( to \d+)?").fullmatch
    written = {"date": datetime.now(UTC).date().isoformat(), "version": version("trace-remote")}
    return environment.get_template("page.html.jinja").render(content | written)


def write(
    results: Results,
    folder: str | os.PathLike,
    *,
    corpus: Any = None,
    k: int = 50,
    threshold: float = 0.7,
) -> Page:
    """Write the report: `index.html`, which needs no other file, and each of its figures as PNG and PDF.

    Args:
        results: A store, an experiment's dataset, or a dict of datasets by their experiments' names.
        folder: Where to write. It is made if it does not exist.
        corpus: Paragraphs about the subjects and new objects, for the objects rate and for RS.
        k: How many top words count in the objects rate.
        threshold: The similarity at which a word counts as a match in the objects rate.

    Returns:
        The path of the page. It is a `pathlib.Path` with two more attributes: `sentences`, the answer with which the
        page opens, and `edit_scores`, the rows of its table of edits. Each is empty if the page has none.

    Examples:
        >>> page = tr.report.write(store["severing"], "report")
        >>> page.name, page.sentences[0].startswith("distilbert/distilgpt2")
        ('index.html', True)
    """
    results = by_experiment(results)
    # With only some facts in view, an experiment may have none.
    names = [name for name in results if name not in NOT_DRAWN and not name.startswith("pair_")]
    datasets = {name: dataset for name in names if (dataset := results.get(name)) is not None}
    pairs = pair_runs(results)
    if (
        not pairs
        and not names
        and (own := [name for name in results if name.startswith("pair_") and name not in EXPERIMENTS])
    ):
        raise TraceError(f"The report can't draw {own[0]}: pass the results of patch_pairs, patch_paths or screen.")
    if pairs and list(datasets) == ["selection"]:
        datasets.clear()
    if not pairs and not datasets.keys() - {"selection"} and ({*names} - {"selection"} or EXPERIMENTS.keys() & results):
        raise TraceError("None of the chosen facts is in the store: choose others.")
    for name, dataset in list(datasets.items()):
        if name in PATCHED and holds(dataset, "metadata") and settings_of(dataset).get("score") == "top_tokens":
            log.warning("The report leaves out the %s, whose top tokens have no effects to draw.", name)
            del datasets[name]
        elif name in MEASURED:
            dataset_of(dataset, name, variables=("objects_rate",) if holds(dataset, "objects_rate") else ())
        elif not holds(dataset, "n_tokens", "metadata"):
            raise TraceError(
                f"{name!r} is no experiment's dataset: pass a store, or a dict like {{'restoration': ...}}."
            )
        elif (known := dataset.attrs.get("experiment")) in MEASURED and is_result(dataset, known):
            raise TraceError(f"The report finds a dataset by its experiment's name: write {known!r} for {name!r}.")
        if "model" not in dataset.dims:
            raise TraceError("The report needs the model dimension: select with a list, as in .sel(model=[name]).")
    folder = Path(folder).expanduser()
    if any(run.folder.parent.parent == folder.parent for run in getattr(results, "runs", ())):
        make_folder(folder, folder.parent)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with taking_turns(folder / ".lock"):  # shards that end together each write it
            gallery = Gallery(folder)
            content = sections(datasets, gallery, corpus, k, threshold)
            content["pairs"] = pair_sections(pairs, gallery)
            said = (sentence for run in content["pairs"] for sentence in (*run["sentences"], *run["cautions"]))
            content["pair_sentences"] = list(dict.fromkeys(said))
            content["model_names"] = list(dict.fromkeys([*content["models"], *(run.model.item() for _, run in pairs)]))
            page = Page(folder, "index.html")
            with replacing(page) as scratch:
                scratch.write_text(_render(content), encoding="utf-8")
    except OSError as error:
        raise TraceError(f"Can't write the report in {folder} ({error.strerror}): name another folder.") from error
    page.sentences = [*content.get("answer", {}).get("sentences", ()), *content["pair_sentences"], *content["notes"]]
    page.edit_scores = content.get("edits", {}).get("rows", [])
    return page
