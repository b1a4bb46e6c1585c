"""The command `ask`: what a model writes, before and after an edit."""

from __future__ import annotations

import functools
import operator
from argparse import Namespace

from rich import box
from rich.table import Column, Table
from rich.text import Text

import trace_remote as tr
from trace_remote.cli import console, inputs, views


def ask(args: Namespace) -> int:
    edits = inputs.edits(args)
    edit = functools.reduce(operator.add, edits) if edits else None
    model = inputs.model(args, args.model, []).load()
    write = functools.partial(tr.generate, model, args.prompts, **inputs.given(args, "tokens", "top_k", "seed"))
    with console.err.status("Writing"):
        # The edit goes first, so that one for another model is refused at once.
        columns = {"after": write(edit=edit), "before": write()} if edit else {"continuation": write()}
    _show({"prompt": args.prompts, **dict(reversed(columns.items()))})
    return 0


def _show(columns: dict[str, list[str]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SQUARE, show_lines=True)
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(Text(text.removeprefix(" ").replace("\n", "\\n")) for text in row))
    views.show_table(table)
