"""The grammar of the command `ask`."""

from __future__ import annotations

import argparse
from collections.abc import Callable


def add_ask_options(ask: argparse.ArgumentParser, count: Callable[[str], int]) -> None:
    add = ask.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="a text for the model to continue, or a question for a chat model")
    add("--tokens", type=count, help="the most tokens to write after each prompt (default: 20)")
    add("--top-k", type=count, metavar="K", help="draw each token from the K likeliest (default: 1, which is greedy)")
    add("--seed", type=int, help="the seed of those draws, which are the same before and after an edit (default: 0)")
