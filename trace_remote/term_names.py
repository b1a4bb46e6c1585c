"""Words for what a block adds to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence

NAMES = {
    "hidden": "Hidden state",
    "attn": "Attention",
    "mlp": "MLP",
    "mamba": "Mamba",
    "experts": "Routed experts",
    "shared_mlp": "Shared MLP",
    "per_layer_input": "Per-layer input",
}
TOKEN_INPUTS = (
    "also gives each block an input of its own for each token. Noise on the embeddings may leave the subject readable "
    "there, which a swapped subject (--corruption swap, tr.Swap) does not."
)


def what_is_traced(terms: Sequence[str]) -> str:
    if not terms:
        return "its blocks' terms can't be told apart, so only hidden states are traced"
    return f"its blocks' terms are traced as {', '.join(terms)}"
