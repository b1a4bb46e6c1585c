"""Results, drawn in the terminal."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text

import trace_remote as tr
from trace_remote.cli.console import duration, out, say
from trace_remote.layer_names import layers_named, window_described

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    import pandas as pd
    import xarray as xr

SHADES = " ·░▒▓█"
HOLDS_LAYER_0 = "^"
COLOURS = {"hidden": "magenta", "attn": "dark_orange", "mlp": "dodger_blue2"}


def show_study(model: str, study: tr.Study) -> None:
    counted = f"facts, {len(study.facts.unknown)} of them not known" if study.facts.unknown else "known facts"
    summary = f"  {model}: {len(study.facts)} {counted}, {len(study.facts.skipped)} skipped on the way"
    name = next((name for name in ("restoration", "severing", "head_restoration") if name in study.results), None)
    if name and study.finished:
        results = study.results[name]
        measure = tr.analysis.measure_of(results)
        if measure.tells_weakness and (weak := int(tr.analysis.weakly_corrupted(results).sum())):
            summary += f"; in {weak}, {measure.corrupter} barely lowers p(object)"
        if missing := int((~tr.analysis.is_measured(results)).sum()):
            summary += f"; {missing} are NaN, for want of a subject to swap in or of a rival object"
    say(summary)


def show_trace(results: xr.Dataset) -> None:
    """One fact's indirect effects: a map of tokens by layers for each module."""
    fact = results.isel(model=0, prompt=0)
    fact = fact.isel(position=slice(int(fact.n_tokens)))
    measure, effect = tr.analysis.measure_of(fact), tr.analysis.effects(fact).indirect
    if not tr.analysis.is_measured(fact):
        raise tr.TraceError("This fact has no other subject to swap in, or no rival object: trace it with noise.")
    clean, corrupted = (float(measure.read(fact, run)) for run in ("clean", "corrupted"))
    out.print(f"{fact.text.item()} → {fact.object.item()}", style="bold", soft_wrap=True)
    how = "corrupted" if measure.corruption == "noise" else "swapped"
    out.print(f"{measure.quantity}: {clean:.3g} clean, {corrupted:.3g} with the subject (*) {how}")
    if measure.tells_weakness and tr.analysis.weakly_corrupted(fact):
        out.print("The corruption barely lowers p(object), so there is little to trace.", style="yellow")
    labels = [
        repr(token)[1:-1] + "*" * int(fact.subject_start <= position < fact.subject_end)
        for position, token in enumerate(fact.tokens.values)
    ]
    layers = fact.sizes["layer"]
    cell = max(1, min(3, (out.width - max(map(len, [*labels, "layer"])) - 2) // layers))
    every = 1 if cell == 3 else 5
    covered = tr.analysis.aie(results).isel(model=0)
    for module in effect.module.values:
        colour = COLOURS.get(module, "green")
        values, own = effect.sel(module=module).values, covered.sel(module=module)
        sizes = abs(effect.sel(module=module)).fillna(0).values
        position, layer = divmod(int(sizes.argmax()), layers)
        grid = Table.grid(padding=(0, 1))
        grid.add_column(justify="right", no_wrap=True)
        grid.add_column(no_wrap=True, overflow="crop")
        for label, row in zip(labels, values, strict=True):
            grid.add_row(
                Text(label), Text.assemble(*(_shade(value / (sizes.max() or 1), cell, colour) for value in row))
            )
        grid.add_row("", Text(HOLDS_LAYER_0 * cell * int((own.first_layer == 0).sum()), style="green"))
        grid.add_row("layer", "".join(str(tick).ljust(every * cell) for tick in range(0, layers, every)), style="dim")
        strongest = f"{measure.scale * values[position, layer]:+.3g} {measure.unit}"
        where = f"{labels[position].strip()!r} in {layers_named(own.first_layer[layer], own.last_layer[layer])}"
        out.print(f"\n{module}: strongest {strongest}, at {where}", style="bold", soft_wrap=True)
        out.print(f"Each cell covers {window_described(int(own.window))}.", style="dim")
        out.print(grid)
    kind = f": {measure.axis_label.lower()}" if measure.unit == "nats" else ": fall in p(object)" * (measure.sign < 0)
    signs = "- is negative" + ", ? was not measured" * bool(effect.isnull().any())
    out.print(f"\nIndirect effect{kind}, from none to each map's largest: {SHADES[1:]}  ({signs})", style="dim")
    out.print(
        f"{HOLDS_LAYER_0} is under the cells that cover layer 0, and so have the first block's effect.", style="dim"
    )


def _shade(share: float, width: int, colour: str) -> tuple[str, str]:
    if math.isnan(share):
        return "?" * width, "dim"
    level = round(share * (len(SHADES) - 1))
    return (SHADES[level] * width, colour) if level >= 0 else ("-" * width, "red")


def show_runs(store: tr.Store) -> None:
    rows = [["model", "experiment", "run", "facts", "dtype", "differs from its model's other runs in"]]
    for run in sorted(store.runs, key=lambda run: run.model):
        try:
            facts = str(len(run.fact_ids()))
        except tr.TraceError as error:
            say(f"note: {error}")
            facts = "?"
        rows.append([run.model, run.experiment, run.id, facts, run.settings["dtype"], store.differences(run)])
    show_rows(rows)


def show_rows(rows: Sequence[Sequence[str]], across: bool = False) -> None:
    """A table whose first row is its header; `across` turns its rows into columns."""
    header, *body = zip(*rows, strict=True) if across else rows
    table = Table(box=None)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in body:
        table.add_row(*map(Text, row))
    show_table(table)


def show_table(table: Table) -> None:
    # Wide enough that little is folded in a pipe.
    out.size = out.size if out.is_terminal else (240, 25)
    out.print(table)


def show_edit(edit: tr.Edit, file: Path) -> None:
    (step,), count = edit.history, len(edit.requests)
    probed = [request for request in edit.requests if request.get("probes")]
    probes = [probe for request in probed if not request["failed"] for probe in request["probes"]]
    # Of many requests, only the probes that the new object reached.
    show_probes([probe for request in probed for probe in request["probes"] if count == 1 or probe["spread"]])
    for request in edit.failed:
        out.print(f"Failed: {request['prompt']} → {request['new']}: {request['failed']}", soft_wrap=True)
    _show_pairs(
        {
            "method": f"{step['method']}, strength {step['strength']:g}" + _retries(edit),
            "changed": f"{step['module']} in layer {', '.join(map(str, step['edited_layers']))}",
            "new object": f"greedy decoding gives it for {count - len(edit.failed)} of {count}",
            "other subjects": f"it spread to {sum(probe['spread'] for probe in probes)} of {len(probes)} probes"
            if probed
            else "not probed",
            "perplexity": f"{step['damage']:.3f} times the unedited model's, on neutral text",
            "file": f"{file} ({file.stat().st_size / 1000:,.0f} kB)",
        }
    )


def _retries(edit: tr.Edit) -> str:
    made = [request for request in edit.requests if not request["failed"]]
    counts = {
        "with look-alikes held still": sum(request["guarded"] for request in made),
        "at a lower strength": sum(request["strength"] < edit.history[0]["strength"] for request in made),
        "with a repair for the bare prompt": sum(request["repairs"] > 0 for request in made),
    }
    return "".join(f"; {f'{count} ' * (len(made) > 1)}{how}" for how, count in counts.items() if count)


def show_probes(probes: list[dict[str, Any]], most: int = 40) -> None:
    """What the model answers for other subjects, before and after an edit."""
    rows = [
        [probe["prompt"], probe["kind"], probe["before"], probe["after"], "the new object" * probe["spread"]]
        for probe in probes[:most]
    ]
    if rows:
        show_rows([["probe", "kind", "before", "after", ""], *rows])
    if len(probes) > most:
        out.print(f"The edit file has {len(probes) - most} more.")


def show_inconsistent(answers: pd.DataFrame) -> None:
    for _, wordings in answers.groupby("prompt", sort=False):
        out.print(f"Expected {wordings.object.iloc[0]}", style="bold", soft_wrap=True)
        for row in wordings.itertuples():
            out.print(f"  {row.wording!r} → {row.answer!r}", soft_wrap=True)


def _show_pairs(pairs: dict[str, Any]) -> None:
    for name, value in pairs.items():
        out.print(f"{name:<17}{value}", soft_wrap=True)


def show_check(check: tr.Check, remote: bool) -> None:
    pairs = {
        "model": f"{check.name}: {check.parameters / 1e9:.2f}B parameters, {check.layers} layers",
        **check.modules,
        "path": check.path + (f" ({check.reason})" if check.reason else ""),
    }
    if not remote:
        pairs["memory"] = (
            f"{check.weight_bytes / 1e9:.1f} GB of weights in {check.precision}, and about "
            f"{check.working_bytes / 1e9:.1f} GB to work in; {check.free_bytes / 1e9:.1f} GB is free on {check.device}"
        )
        pairs["time"] = (
            f"about {duration(check.seconds)} for a study of {check.facts} ten-token facts on {check.device}"
        )
    _show_pairs(pairs)
    if not remote and check.weight_bytes + check.working_bytes > check.free_bytes:
        out.print(
            "It does not fit: try --dtype bfloat16, --quantize nf4, --device-map auto or --remote.", soft_wrap=True
        )
    out.print("Layout and path were tried on random weights in this shape; a run checks them again.", soft_wrap=True)


def show_server(server: tr.Server) -> None:
    deployments = server.deployments()
    loaded = sorted({deployment.name for deployment in deployments if deployment.is_loaded})
    on_demand = sorted({deployment.name for deployment in deployments} - set(loaded))
    pairs = {
        "server": f"{server.host} is reachable",
        "versions": server.versions(),
        "serves": ", ".join(loaded) or "none",
    }
    _show_pairs(pairs | ({"on demand": ", ".join(on_demand)} if on_demand else {}))
