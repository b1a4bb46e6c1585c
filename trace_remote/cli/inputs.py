"""From arguments to the library's objects."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import trace_remote as tr
from trace_remote.cli import console


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def model_options(args: Namespace) -> dict[str, Any]:
    options = given(args, "revision", "adapter", "dtype", "quantize", "device_map", "remote", "trust_remote_code")
    options |= given(args, "bos", "chat", "lead_in")
    return options | {"modules": dict(getattr(args, "modules", []))}


def edits(args: Namespace) -> list[tr.Edit]:
    return [tr.load_edit(path) for path in getattr(args, "edits", [])]


def model(args: Namespace, name: str, applied: list[tr.Edit]) -> tr.LazyModel:
    for option, suffix in {"--chat": "+chat", "--revision": f"@{getattr(args, 'revision', '')}"}.items():
        plain = name.replace(suffix, "")
        if option[2:] in args and plain != name and plain in getattr(args, "models", ()):
            raise tr.TraceError(f"{option} applies to every model, so {plain} would be {name} too: leave out {option}.")
    return tr.LazyModel(name, edits=applied, **model_options(args))


def read(args: Namespace, reader: Callable[..., list]) -> list:
    """With --by, a column that won't do is found here, before any work, and a study's groups take turns."""
    facts = reader(args.facts, **reading_options(args))
    if "by" not in args or args.command != "study":
        return facts
    from trace_remote.cli.groups import in_turns

    return in_turns(facts, _groups(args), args.by, getattr(args, "n", None))


def reading_options(args: Namespace) -> dict[str, Any]:
    return {"columns": dict(getattr(args, "columns", [])), **given(args, "skip_bad", "sheet", "template", "under")}


def _groups(args: Namespace) -> dict[tr.Fact, list[str]]:
    with console.hiding_warnings():  # they were given when the facts were read
        return tr.read_groups(args.facts, args.by, **reading_options(args))


def corpus(args: Namespace) -> tr.Corpus | None:
    return tr.read_corpus(args.corpus) if hasattr(args, "corpus") else None


def store(args: Namespace) -> tr.Store:
    where: dict[str, list[str]] = {}
    for name, value in getattr(args, "where", []):
        where.setdefault(name, []).append(value)
    return tr.open_store(args.store, **where)


def compared(args: Namespace, results: tr.Store) -> Any:
    """What the report sets side by side: models, or with --by groups of facts."""
    if "by" not in args:
        return results
    datasets = tr.analysis.grouped(results, _groups(args) if "facts" in args else args.by)
    return {name: dataset.assign_attrs(grouped_by=args.by) for name, dataset in datasets.items()}
