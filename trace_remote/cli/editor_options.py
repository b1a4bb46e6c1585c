"""The options that set up an editor, which `edit` and `evaluate` share."""

from __future__ import annotations

import argparse


def add_editor_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("editor").add_argument
    add("--in", dest="edited_module", choices=["mlp", "attn"], help="whose output matrix to change (default: mlp)")
    add("--layer", type=int, help="default: chosen by a short sweep, once for each model")
    add("--strength", type=float, help="default: likewise")
    add("--statistics", metavar="FILE", help="a corpus for the key statistics (default: the model's own text)")
    add("--tokens", type=int, help="how much of it (default: 8 for each dimension of a key)")
    add("--key", choices=["fitted", "mean", "prompt"], help="ROME's variant (default: fitted)")
    add("--no-check", dest="check", action="store_false", help="keep the first try, whatever it does")
    add(
        "--probe",
        action=argparse.BooleanOptionalAction,
        help="retry or refuse an edit that spreads to other subjects or loops (default: in edit, not in evaluate)",
    )
