"""Where things are in a model, as plain data. Nothing here needs torch."""

from __future__ import annotations

from typing import Any, NotRequired, TypeAlias, TypedDict

MODULES = ("hidden", "attn", "mlp")
"""What can be patched in a layer: the block's output, and the two updates that the block adds to its input."""
UPDATES = MODULES[1:]
OTHER_TERMS = ("mamba", "experts", "shared_mlp", "per_layer_input")
"""What some blocks add beside those two, or in their place."""
QKV = ("query", "key", "value")

Columns: TypeAlias = tuple[str, list[tuple[str, list[int]]]]
"""A module's path, and for each head-sized stretch of its output: which of `QKV` it is, and the heads that read it."""


class Kind(TypedDict):
    """Blocks that are built alike, and so share a layout."""

    layers: list[int]
    children: list[str]
    """Every module inside such a block, by its path from the block."""
    weighted: list[str]
    """Those that hold a matrix, themselves or further down."""
    leaves: list[str]
    """Those that hold no other module. A matrix and its adapter count as one."""
    term_names: dict[str, str]
    """For the block's own children: what a term that comes from one would be called."""


class Structure(TypedDict):
    """What the module tree and the config say, before any forward pass."""

    embedding: str
    head: str
    blocks: list[str]
    kinds: list[Kind]
    named: dict[str, str]
    """The modules that the user named."""
    heads: int
    window: int
    """These two are as in `Layout`."""
    may_be_sharded: NotRequired[bool]
    split_by_column: NotRequired[list[str]]
    """If so, the endings of those matrices' paths. Their inputs are distributed tensors, which no sandbox takes."""


class Layout(TypedDict):
    """Where to intervene. Each list has one entry a layer, and modules are given by their paths.

    `discovery.find_layout` makes it. `cache` and `narrows` stay off until a strategy that allows them passes its trial.
    """

    embedding: str
    head: str
    hidden: list[str]
    terms: list[list[str]]
    """The names of what the block adds to its input, in the order of their making; none if they can't be told apart.
    Each name is a key here, for that term's modules, with None in the layers that lack it."""
    attn: list[str]
    mlp: list[str]
    is_standard: bool
    """Whether each block only adds attention and an MLP. Otherwise nothing inside the terms is laid out."""
    mlp_entry: list[str]
    """The module whose input starts the MLP's work."""
    attn_inputs: list[list[str]]
    """The matrices that start attention's work, such as those of the queries, keys and values, in their order."""
    attn_projection: list[str | None]
    mlp_projection: list[str | None]
    """None where there is no single output matrix, as in a mixture of experts."""
    tuple_length: list[int]
    """Of the block's output; 0 for a bare tensor."""
    width: int
    streams: NotRequired[int]
    """If blocks hand on several states for each token, as Gemma 3n's do. `width` is that of all, side by side."""
    has_token_inputs: NotRequired[bool]
    """Whether the tokens also reach the blocks by another way than the first one's input."""
    embedding_width: int
    vocabulary: int
    dtype: str
    update_scale: float
    """The constant factor on what the modules add: 1, but for Granite."""
    cache: bool
    """Whether earlier tokens' keys and values are to be kept between passes."""
    heads: int
    """Of attention, in each layer; 0 if some layer mixes tokens in another way."""
    window: int
    """Its sliding window of attention, if that is short; else 0."""
    narrows: bool
    """Whether its products can be given only some of a block's tokens."""
    qkv: NotRequired[list[list[Columns]]]
    """Where queries, keys and values lie, for each of `attn_inputs`. `qkv.find_qkv` finds that when it is needed."""
    embedding_scale: NotRequired[float]
    """Where the embedding's output may be out of reach: see `embeddings.py`."""
    lets_through: NotRequired[bool]
    """False if some block changes its input even with all its terms zeroed, as under a hook."""
    changes: NotRequired[dict[str, Any]]
    """The edits that a trace has to make on activations: see `tracing.py`."""
    unmade: NotRequired[set[str]]
    """Inside a trace: the paths of those changes that are still to be made."""
