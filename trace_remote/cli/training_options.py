"""The grammar of the command `train-editor`."""

from __future__ import annotations

import argparse

from trace_remote.cli import values


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--method", required=True, choices=["mend", "ke"], help="the editor to train: MEND or KnowledgeEditor")
    add("--out", metavar="FILE", help="the file to save the editor in (default: METHOD-editor-CHECKSUM.safetensors)")
    add("-n", type=values.count, help="train on only the first N requests of the file (default: all)")
    add = parser.add_argument_group("training").add_argument
    add(
        "--minutes",
        type=values.positive,
        help="how long to train, over all stopped runs (default: 30, unless --steps is set)",
    )
    add("--steps", type=int, help="the most steps to train for; 0 gives the untrained editor")
    add("--layers", type=int, nargs="+", metavar="LAYER", help="the layers to edit, from 0 (default: the last three)")
    add("--size", type=values.count, help="the rank of MEND's layers, or the width of KnowledgeEditor's (default: 256)")
    add("--batch", type=values.count, help="how many examples make a step (default: 8)")
    add("--rate", type=values.positive, help="Adam's highest learning rate (default: 0.006 for mend, 0.001 for ke)")
    add(
        "--edit-weight",
        type=values.positive,
        help="the weight of the new object in the loss, beside 1 for drift (default: 0.1)",
    )
    add("--tokens", type=values.count, help="how much text the model writes to train on (default: 8000)")
    add("--seed", type=int, help="the seed of the first weights and of the order of the examples (default: 0)")
