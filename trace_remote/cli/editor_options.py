"""The options that set up an editor, which `edit` and `evaluate` share."""

from __future__ import annotations

import argparse
import ast
from typing import Any


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except SyntaxError, ValueError:
        return name, value


def add_editor_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("editor").add_argument
    swept = "By default a short search chooses it, once for each model"
    add("--in", dest="edited_module", choices=["mlp", "attn"], help="whose output matrix to change (default: mlp)")
    add("--layer", type=int, help=f"the layer to edit, from 0. {swept}")
    add("--strength", type=float, help=f"how far the edit may move the model. {swept}")
    add(
        "--set",
        dest="method_options",
        type=_option,
        action="append",
        metavar="NAME=VALUE",
        help="set an option of the method, as in steps=30; repeat it for several",
    )
    add("--statistics", metavar="FILE", help="text for the key statistics (default: text that the model writes)")
    add("--tokens", type=int, help="how many tokens of that text to use (default: 8 for each dimension of a key)")
    add(
        "--key",
        choices=["specific", "fitted", "mean", "prompt"],
        help="ROME's variant: prompt is its authors' (default: fitted)",
    )
    add("--no-check", dest="check", action="store_false", help="keep the first try, even if it fails or does harm")
    add(
        "--probe",
        action=argparse.BooleanOptionalAction,
        help="retry or refuse an edit that spreads to other subjects or makes text loop (default: only in edit)",
    )
