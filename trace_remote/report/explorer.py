"""The data behind the page's explorer: each fact's indirect effects, small enough to embed."""

from __future__ import annotations

import base64
import difflib
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.blocks import with_own_modules
from trace_remote.analysis.coverage import coverage
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import is_measured, measure_of
from trace_remote.layer_names import window_described
from trace_remote.report.tables import NAMES

MOST_VALUES = 4_000_000
"""Over all models. Each takes under three bytes of the page."""
MOST_FACTS = 500
STEPS = 32_000
MISSING = -32_768


def explorer_data(restoration: xr.Dataset) -> dict[str, Any]:
    models, measure = [], measure_of(restoration)
    for results in each_model(restoration):
        results = with_own_modules(results)
        results, layers = results.isel(prompt=is_measured(results).values), int(results.n_layers)
        sizes = (results.n_tokens.values * layers * results.sizes["module"]).cumsum()
        count = min(MOST_FACTS, max(1, int((sizes <= MOST_VALUES / restoration.sizes["model"]).sum())))
        shown = results.isel(prompt=slice(count), layer=slice(layers))
        columns = [shown[name] for name in ("text", "object", "tokens", "n_tokens", "subject_start", "subject_end")]
        columns += [measure.read(shown, "clean"), measure.read(shown, "corrupted"), measure.effect(shown)]
        arrays = (
            column.transpose("prompt", "module", "position", "layer", missing_dims="ignore").values
            for column in columns
        )
        facts = sorted((_fact(*row) for row in zip(*arrays, strict=True)), key=lambda fact: fact["text"])
        described = {"name": results.model.item(), "layers": layers, "count": results.sizes["prompt"]}
        models.append(described | {"modules": _modules(shown), "facts": facts})
    return {"models": models, **{name: getattr(measure, name) for name in ("quantity", "unit", "scale", "sign")}}


def _modules(results: xr.Dataset) -> list[dict[str, Any]]:
    """Each module's name, its window in words, and the first and last layer of each of its cells."""
    covered = xr.Dataset(coverage(results, "window")).astype(int)
    return [
        {
            "name": NAMES[name],
            "window": window_described(int(covered.window.sel(module=name))),
            "first": covered.first_layer.sel(module=name).values.tolist(),
            "last": covered.last_layer.sel(module=name).values.tolist(),
        }
        for name in results.module.values
    ]


def _fact(
    text: str, answer: str, tokens: Any, length: Any, start: Any, end: Any, clean: Any, corrupted: Any, effects: Any
) -> dict[str, Any]:
    effects = effects[:, : int(length)]
    step = float(np.nanmax(abs(effects))) / STEPS or 1.0
    levels = np.where(np.isnan(effects), MISSING, np.rint(effects / step)).astype("<i2")
    return {
        "text": f"{text} → {answer}",
        "tokens": readable(list(tokens[: int(length)]), text),
        "subject": [int(start), int(end)],
        "clean": float(clean),
        "corrupted": float(corrupted),
        "step": step,
        "levels": base64.b64encode(levels.tobytes()).decode(),
    }


def readable(tokens: list[str], text: str) -> list[str]:
    """The tokens, with each piece of a character shown as the characters that it is a part of."""
    joined = "".join(tokens)
    if "\ufffd" not in joined:
        return tokens
    pieces = list(joined)
    for _, start, end, first, stop in difflib.SequenceMatcher(None, joined, text, autojunk=False).get_opcodes():
        for index in range(start, end):
            if pieces[index] == "\ufffd" and first < stop:
                pieces[index] = f"‹{text[first:stop]}›"
    ends = np.cumsum([len(token) for token in tokens])
    return ["".join(pieces[end - len(token) : end]) for token, end in zip(tokens, ends, strict=True)]
