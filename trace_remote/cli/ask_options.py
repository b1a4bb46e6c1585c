"""The grammar of the command `ask`."""

from __future__ import annotations

import argparse

from trace_remote.cli import values


def add_ask_options(ask: argparse.ArgumentParser) -> None:
    add = ask.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="a text for the model to continue, or a question for a chat model")
    add("--tokens", type=values.count, help="the most tokens to write after each prompt (default: 20)")
    add(
        "--top-k",
        type=values.count,
        metavar="K",
        help="draw each token from the K likeliest (default: 1, which is greedy)",
    )
    add("--seed", type=int, help="the seed of those draws, which are the same before and after an edit (default: 0)")
