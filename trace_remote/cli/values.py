"""The kinds of value that options take, each as argparse's `type=`."""

from __future__ import annotations

import argparse
import math
import re
from contextlib import suppress


def name_and_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")


def cosine(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"give a number above 0 and up to 1, not {text!r}")
    return float(text)


def token(text: str) -> str | int:
    """A token's index, or else its name."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text
