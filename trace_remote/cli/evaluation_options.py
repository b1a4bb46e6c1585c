"""The options of `edit` and `evaluate` for batches in sequence, and for the scores beyond CounterFact's."""

from __future__ import annotations

import argparse

from trace_remote.cli import values


def add_evaluation_options(edit: argparse.ArgumentParser, evaluate: argparse.ArgumentParser) -> None:
    edit.add_argument(
        "--batch",
        type=values.count,
        help="edit this many requests at a time, each batch on top of those before it, and draw how the model fares",
    )
    edit.add_argument(
        "--watch",
        type=int,
        help="with --batch, how many of the first requests to score along the way; 0 for none (default: 100)",
    )
    evaluate.add_argument(
        "--plus",
        action=argparse.BooleanOptionalAction,
        help="also ask each neighbour behind the edited sentence, as CounterFact+ does (default: yes)",
    )
    for parser in (edit, evaluate):
        parser.add_argument(
            "--zsre",
            choices=["easyedit", "rome"],
            help="for a file of zsRE: edit towards its made-up answers (easyedit, the default) or its true ones (rome)",
        )
