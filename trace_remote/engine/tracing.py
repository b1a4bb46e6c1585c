"""Run a trace in which no edit can be forgotten.

Where weights can't be written, an edit is made on activations, and a trace has to make it at the right moment among
its own reads and writes. So every trace goes through `run_trace`, which fails if a change was neither made nor skipped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import nnsight
import torch

from trace_remote.engine.changes import changed, projection_path
from trace_remote.engine.sites import in_streams, module_at

if TYPE_CHECKING:
    from collections.abc import Callable

    from trace_remote.engine.changes import Site
    from trace_remote.engine.layout import Layout


def run_trace(model: Any, layout: Layout, intervene: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    """What `intervene(model, layout, *args)` gives while the model runs on `inputs`, by default with no cache."""
    if layout.get("changes"):
        layout = {**layout, "unmade": set(layout["changes"])}
    with model.trace(**{"use_cache": False, **inputs}):
        result = nnsight.save(intervene(model, layout, *args))
    if unmade := layout.get("unmade"):
        raise RuntimeError(f"{intervene.__name__} ignored the edit of {min(unmade)}: it must call apply_change.")
    return result


def apply_change(model: Any, layout: Layout, site: Site) -> None:
    """Inside a trace, before the site's output is read: make the layout's change to it, if there is one."""
    path = projection_path(layout, site)
    if path in layout.get("changes", {}):
        projection = module_at(model, path)
        keys = projection.input
        projection.output = changed(projection.output, keys, layout["changes"][path])
        layout["unmade"].remove(path)


def apply_changes(model: Any, layout: Layout, first: Site = (0, ""), stop: Site | None = None) -> None:
    """Inside a trace: let the sites from `first` up to `stop` run, with their changes. (layer, "") starts a block."""
    for site in _sites(layout, first, stop):
        apply_change(model, layout, site)


def leave_out(layout: Layout, first: Site, stop: Site | None = None) -> None:
    """Inside a trace: the sites from `first` up to `stop` need no change, as they don't run or nothing reads them."""
    if layout.get("unmade"):
        layout["unmade"] -= {projection_path(layout, site) for site in _sites(layout, first, stop)}


def _sites(layout: Layout, first: Site, stop: Site | None) -> list[Site]:
    sites = ((layer, module) for layer in range(first[0], len(layout["hidden"])) for module in ("attn", "mlp"))
    return [site for site in sites if first <= site and (stop is None or site < stop)]


def skip_blocks(model: Any, layout: Layout, layers: range, hidden: torch.Tensor) -> None:
    """Inside a trace: have each of these blocks give `hidden` without running."""
    leave_out(layout, (layers.start, ""), (layers.stop, ""))
    hidden = in_streams(hidden, layout.get("streams"))
    for layer in layers:
        length = layout["tuple_length"][layer]
        module_at(model, layout["hidden"][layer]).skip((hidden, *[None] * (length - 1)) if length else hidden)


def skip_head(model: Any, layout: Layout) -> None:
    """Inside a trace: compute no logits."""
    module_at(model, layout["head"]).skip(torch.zeros(1, 1, layout["vocabulary"]))  # a sharded head gathers that many


def skip_above(model: Any, layout: Layout, site: Site, hidden: torch.Tensor) -> None:
    """Inside a trace that has read all it needs at this site: run nothing after the site's block."""
    leave_out(layout, site)
    skip_blocks(model, layout, range(site[0] + 1, len(layout["hidden"])), hidden)
    skip_head(model, layout)
