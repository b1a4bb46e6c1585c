"""Read a model's activations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import xarray as xr

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact, as_text, listed
from trace_remote.data.pair import Pair
from trace_remote.errors import TraceError
from trace_remote.experiments.activations import Activations, Prompt
from trace_remote.experiments.patches import RUNS
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress
from trace_remote.runs.runner import StorePath, results
from trace_remote.validation import require_choice

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@public
def activations(
    model: Model,
    prompts: str | Fact | Pair | Iterable[str | Fact | Pair],
    site: str = "hidden",
    *,
    layers: int | Iterable[int] | None = None,
    run: str = "clean",
    store: StorePath = None,
    progress: Progress = no_progress,
) -> xr.DataArray:
    """Read one site of the model at every token of some prompts.

    Args:
        model: A model from `load`.
        prompts: Texts, facts or pairs.
        site: "hidden" for the blocks' outputs; "attn" or "mlp" for the terms that they add; "heads" for each head's
            output; "query", "key" or "value", before any rotary embedding; or "neurons".
        layers: One layer or several. The default is all.
        run: Which prompt of a pair to read: "clean" or "corrupted".
        store: A folder in which to save results as they come. Results that are there already are not computed again.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A float32 array by `model`, `prompt`, `layer`, `position` and `feature`. The sites of heads have `head` before
        `feature`, and neurons have `neuron` in its place. Heads that share their keys and values each show them.
        Positions past a prompt's end are NaN. A `Patch` takes any vector of it as its value.

    Examples:
        >>> states = tr.activations(model, "The capital of France is", "heads", layers=[2, 3])
        >>> dict(states.sizes)
        {'model': 1, 'prompt': 1, 'layer': 2, 'position': 5, 'head': 12, 'feature': 64}
    """
    require_choice("The run", run, RUNS)
    items = [_item(given, run) for given in listed(prompts)]
    if not items:
        raise TraceError("There are no prompts to read: give a text, a Fact or a Pair, or a list of them.")
    by_id = {item.id: item for item in items}
    found = results(model, Activations(model, site, layers, run), store, by_id, progress).activation
    return found if len(by_id) == len(items) else found.sel(prompt=[item.id for item in items])


def _item(given: Any, run: str) -> Any:
    if isinstance(given, Pair):
        return Prompt(getattr(given, run), given.id, given.source)
    if run != "clean":
        raise TraceError("Only a Pair has a corrupted prompt: leave out run=.")
    if isinstance(given, Fact):
        return given
    text = as_text("prompt", given)
    return Prompt(text, content_id(["prompt", text]))
