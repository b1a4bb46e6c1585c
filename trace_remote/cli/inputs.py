"""From arguments to the library's objects."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import trace_remote as tr


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def model_options(args: Namespace) -> dict[str, Any]:
    options = given(args, "revision", "adapter", "dtype", "quantize", "device_map", "remote", "trust_remote_code")
    options |= given(args, "bos", "chat", "lead_in")
    return options | {"modules": dict(getattr(args, "modules", []))}


def edits(args: Namespace) -> list[tr.Edit]:
    return [tr.load_edit(path) for path in getattr(args, "edits", [])]


def model(args: Namespace, name: str, applied: list[tr.Edit]) -> tr.LazyModel:
    return tr.LazyModel(name, edits=applied, **model_options(args))


def read(args: Namespace, reader: Callable[..., list]) -> list:
    return reader(
        args.facts, columns=dict(getattr(args, "columns", [])), **given(args, "skip_bad", "sheet", "template", "under")
    )


def corpus(args: Namespace) -> tr.Corpus | None:
    return tr.read_corpus(args.corpus) if hasattr(args, "corpus") else None


def store(args: Namespace) -> tr.Store:
    where: dict[str, list[str]] = {}
    for name, value in getattr(args, "where", []):
        where.setdefault(name, []).append(value)
    return tr.open_store(args.store, **where)


def compared(args: Namespace, results: tr.Store) -> Any:
    """What the report sets side by side."""
    return results
