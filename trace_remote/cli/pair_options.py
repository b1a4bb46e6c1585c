"""The grammar of `trace-remote pairs`."""

from __future__ import annotations

import argparse

from trace_remote.cli import values


def add_pair_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder"
    )
    parser.add_argument(
        "--pairs",
        metavar="FILE",
        help="a file with the columns clean, corrupted, answer and foil, in any format that --facts takes",
    )
    parser.add_argument("--out", metavar="DIR", help="the folder for the report (default: STORE/pairs-report)")
    add = parser.add_argument_group("what is patched").add_argument
    add(
        "--sites",
        nargs="+",
        choices=["blocks", "heads", "neurons"],
        help="patch each block at each token, each attention head, or some MLP neurons (default: blocks; and with "
        "--screen, heads)",
    )
    add(
        "--direction",
        choices=["denoise", "noise"],
        help="write clean activations into the corrupted run (denoise), or the reverse (default: denoise; and for "
        "paths, noise)",
    )
    add(
        "--positions",
        nargs="+",
        type=values.token,
        metavar="TOKEN",
        help="patch only these tokens: changed, last, a label or an index (default: all)",
    )
    add(
        "--parts",
        nargs="+",
        choices=["output", "query", "key", "value"],
        help="which parts of each head to patch (default: output)",
    )
    add("--heads", nargs="+", metavar="L.H", help="patch only these heads, as in 9.6 for head 6 of layer 9")
    add("--neurons", nargs="+", metavar="L.N", help="the neurons to patch, as in 5.120 for neuron 120 of layer 5")
    add = parser.add_argument_group("paths").add_argument
    add(
        "--paths-to",
        nargs="+",
        metavar="RECEIVER",
        help="patch each head along one path only: to logits, or to some heads such as 9.6 9.9",
    )
    add("--part", choices=["query", "key", "value"], help="the part of the receiving heads that the path leads to")
    add = parser.add_argument_group("the screen").add_argument
    add(
        "--screen",
        action="store_true",
        help="estimate every head or neuron from gradients, and measure only the strongest. On NDIF this needs a "
        "trusted key",
    )
    add("--top", type=int, help="how many of them to measure (default: 15)")
    add(
        "--points",
        type=float,
        nargs="+",
        metavar="SHARE",
        help="take the gradient this share of the way from the patched prompt to the other, and average over "
        "several; 0 is plain attribution patching (default: 0.3)",
    )
