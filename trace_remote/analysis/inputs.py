"""What an analysis is given: the experiment's dataset, or a store that holds it. Anything else is refused."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import xarray as xr

from trace_remote.errors import TraceError

type Results = xr.Dataset | Mapping[str, xr.Dataset]
"""An experiment's dataset; or a store, or a dict of datasets by their experiments' names."""


def _scored(*runs: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{run}" for run in runs for prefix in ("p", "score"))


MEASURED = {
    "restoration": _scored("restored", "held"),
    "severing": _scored("severed"),
    "controls": _scored("single"),
    "knockout": ("top_tokens",),
    "selection": ("skipped",),
    "head_restoration": _scored("head_restored", "head_held"),
    "head_knockout": ("p_head_zeroed",),
    "edge_knockout": ("p_edge_cut",),
    "lens": ("subject_tokens",),
    "patching": _scored("patched"),
    "evaluation": ("nll_rewrite",),
    "consistency": ("answers",),
    **dict.fromkeys(("variation_noise", "variation_swap", "variation_bos"), ("score_below_restored",)),
}
"""The variables by any of which each experiment's dataset is known."""
CORRUPTED = _scored("corrupted")
"""Those by which any experiment with a corrupted run is known."""


def described(given: Any) -> str:
    """What the user passed, for an error."""
    if isinstance(given, xr.Dataset):
        return f"a dataset of {', '.join(map(str, list(given)[:4])) or 'nothing'}"
    if isinstance(given, Mapping):
        return f"results of {', '.join(map(str, given)) or 'nothing'}"
    return f"the path {str(given)!r}" if isinstance(given, str | os.PathLike) else f"a {type(given).__name__}"


def holds(given: Any, *names: str) -> bool:
    """Whether it is a dataset with all these variables or coordinates."""
    return isinstance(given, xr.Dataset) and all(name in given.variables for name in names)


def is_result(given: Any, experiment: str, variables: tuple[str, ...] = ()) -> bool:
    """Whether it is that experiment's dataset, or any experiment's that has one of the `variables`."""
    if experiment == "restoration" and not variables and holds(given, "restored_window"):
        return False  # a variation, which has a `score_restored` too
    return any(holds(given, name, "n_tokens", "metadata") for name in variables or MEASURED[experiment])


def settings_of(results: xr.Dataset) -> dict[str, Any]:
    """Those of the first model's run."""
    return json.loads(results.metadata.values.flat[0])


def by_experiment(given: Any) -> Mapping[str, xr.Dataset]:
    """A store as it is, a study's results, or one dataset under its experiment's name."""
    if isinstance(given, xr.Dataset):
        if holds(given, "roles", "metadata"):
            return {settings_of(given)["experiment"]: given}
        names = [name for name in MEASURED if is_result(given, name)]
        if len(names) > 1:
            names = [settings_of(given).get("experiment", names[0])]
        if names:
            return {names[0]: given}
    elif isinstance(results := getattr(given, "results", given), Mapping):
        return results
    raise TraceError(
        f"This needs what an experiment returns, or a store, and got {described(given)}: pass tr.open_store(FOLDER)."
    )


def dataset_of(
    given: Any, *experiments: str, dims: tuple[str, ...] = (), variables: tuple[str, ...] = ()
) -> xr.Dataset:
    """The dataset of the first of these experiments that `given` is or holds, with all these dimensions.

    A dataset is known by its experiment's own variables, or by `variables`.
    """
    found = getattr(given, "results", given)
    if isinstance(found, Mapping) and not isinstance(found, xr.Dataset):
        found = next((dataset for name in experiments if (dataset := found.get(name)) is not None), None)
    if not any(is_result(found, name, variables) for name in experiments):
        raise TraceError(
            f"This needs the results of {' or '.join(experiments)}, and got {described(given)}: pass what that "
            f"experiment returns, or tr.open_store(FOLDER)[{experiments[0]!r}]."
        )
    require_dims(found, *dims)
    return found


def require_dims(given: xr.Dataset | xr.DataArray, *dims: str) -> None:
    if missing := [dim for dim in dims if dim not in given.dims]:
        raise TraceError(
            f"This needs every {missing[0]}: keep it by selecting with a list, as in .sel({missing[0]}=[...])."
        )
