"""The language in which experiments speak to the engine, and its translation into index tables.

A branch is a base run with some activations replaced by values from another. Everything here is plain data, since
it crosses to NDIF.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypeAlias, TypedDict

import numpy as np

from trace_remote.engine.layout import MODULES, OTHER_TERMS, QKV

if TYPE_CHECKING:
    from collections.abc import Mapping

    import torch

PART = 2**32
"""A patch that adds, or writes only a part of its site, has the code `ref + PART * (1 + the part's index)`."""
SITES = (*MODULES, "qkv")
"""A branch can patch each of these once for each token and layer."""
ALL_SITES = (*SITES, *OTHER_TERMS)
"""The further ones are never packed."""
SITE_OF_PART = {"heads": "attn", "edges": "attn", "neurons": "mlp", **dict.fromkeys(QKV, "qkv")}
READ_BY_LATER_TOKENS = ("key", "value")

Part: TypeAlias = tuple[str, tuple[int, ...]]
"""("heads", "query", "key" or "value", the heads' numbers); ("neurons", their numbers); or ("edges", the positions
that the token may not attend to)"""
WirePatch: TypeAlias = tuple[str | Part, int, int, int, str]
"""(module or part, position, first layer, one past the last layer, source). The source is a run, "zero" or a vector's
name. After a "+" it is added to what is there."""
WireBranch: TypeAlias = tuple[str, tuple[WirePatch, ...]]
"""(base run: "clean" or "corrupted", patches)"""
Strategy: TypeAlias = Literal["packed", "packed-dense", "plain", "full"]
"""How branches are run, fastest first. Users know it as the model's `path`."""


class Corruption(TypedDict):
    start: int
    end: int
    std: float
    seed: int | list[int]
    again: NotRequired[list[tuple[int, int]]]
    """The start and end of the subject's other mentions. They get its noise, lined up at their last tokens."""
    subjects: NotRequired[list[list[int]]]
    """Tokens to stand from `start` to `end`, and then in the other mentions. The samples take these in turn."""
    noise: NotRequired[torch.Tensor]
    """(sample, token, width): the noise, where it has been drawn already."""


class Route(TypedDict):
    """The only way by which a branch's patch may act: see `routes.py`."""

    part: str
    """One of `QKV`."""
    receivers: list[tuple[int, tuple[int, ...]]]
    """Layers, each with its receiving heads. With none, the route ends at the logits."""


class Case(TypedDict):
    """One text, and every branch to run on it."""

    ids: list[int]
    corruption: Corruption | None
    samples: int
    reads: list[int]
    """The positions whose next-token distribution is read."""
    targets: list[int]
    """The token scored at each of them."""
    top_k: int
    branches: list[WireBranch]
    rivals: NotRequired[list[int]]
    """Tokens to set against the first target, which the samples take in turn. It asks for `log_p` and `margin`."""
    vectors: NotRequired[dict[str, list[float]]]
    """By name, which means the same in every case. A vector is repeated to fill its site, as one for a head is."""
    candidates: NotRequired[list[list[int]]]
    """For each read, tokens to score in the place of the target. It asks for `candidates` and `divergence`."""
    route: NotRequired[Route]
    """It is the same in every case, and needs a single sample."""


class Answer(TypedDict):
    p: torch.Tensor
    """(branch,): the targets' joint probability, averaged over noise samples."""
    top: torch.Tensor
    """(branch, read, top_k): the likeliest tokens in the first sample."""
    log_p: NotRequired[torch.Tensor]
    """(branch,): the mean over samples of the joint log-probability."""
    margin: NotRequired[torch.Tensor]
    """(branch,): the mean of the first target's logit less its rival's; NaN without rivals."""
    candidates: NotRequired[torch.Tensor]
    """(branch, read, candidate): their log-probabilities in the first sample."""
    divergence: NotRequired[torch.Tensor]
    """(branch,): KL(clean run, branch) of the next token at the first read, in the first sample."""


class Table(TypedDict):
    """The distinct branches of several cases, as arrays.

    A *ref* names one token's state in the base runs: `source * span + case * length + position`, where the
    source is 0 for clean and 1 for corrupted. The ref `2 * span` is zeros, and those after it are `vectors`.
    """

    length: int
    span: int
    vectors: list[str]
    parts: list[tuple[str, tuple[int, ...], bool]]
    """Each as on the wire, or (module, (0,)) for a whole one; and whether it is added to."""
    case: np.ndarray
    """(branch,)"""
    base: np.ndarray
    """(branch,): the ref of the base run's first token."""
    is_read: np.ndarray
    """(branch, position)"""
    birth: np.ndarray
    """(branch,): the first block that has to run."""
    start: np.ndarray
    """(branch,): the first position that differs from the base run."""
    end: np.ndarray
    """(branch,): one past the last position read."""
    patches: np.ndarray
    """(patch, 6): branch, site, position, first layer, stop layer, and ref or code."""


def spans_of(corruption: Corruption) -> list[tuple[int, int]]:
    return [(corruption["start"], corruption["end"]), *corruption.get("again", [])]


def simplify(branch: WireBranch, case: Case, layers: int) -> WireBranch:
    """The same branch without the patches that causality rules out, so that equal branches run once."""
    base, patches = branch
    # Clean and corrupted runs agree before the subject, unless something else has been written there.
    agree_until = min(spans_of(case["corruption"]))[0] if case["corruption"] else 0
    if any(patch[4] not in ("clean", "corrupted") for patch in patches):
        agree_until = 0
    kept = []
    for module, position, first, stop, source in patches:
        stop = min(stop, layers if position in case["reads"] or module[0] in READ_BY_LATER_TOKENS else layers - 1)
        if first < stop and agree_until <= position <= case["reads"][-1]:
            kept.append((module, position, first, stop, source))
    if all(patch[4] == base for patch in kept):
        kept = []
    return base, tuple(kept)


def tabulate(cases: list[Case], layers: int) -> tuple[Table, list[list[int]]]:
    """The table of these cases, and for each case the row in it of each of its branches."""
    length = max(case["reads"][-1] + 1 for case in cases)
    span = len(cases) * length
    rows: dict[tuple[int, WireBranch], int] = {}
    where = [
        [rows.setdefault((index, simplify(branch, case, layers)), len(rows)) for branch in case["branches"]]
        for index, case in enumerate(cases)
    ]
    columns = []
    patches: list[int] = []
    vectors = list({name: None for case in cases for name in case.get("vectors", ())})
    constants = {name: 2 * span + index for index, name in enumerate(["zero", *vectors])}
    parts: dict[tuple[str, tuple[int, ...], bool], int] = {}
    for row, (index, (base, branch)) in enumerate(rows):
        origin = {"clean": index * length, "corrupted": span + index * length}
        end = cases[index]["reads"][-1] + 1
        # A block's output is the next block's input, so replacing it runs nothing in its own layer.
        births = (first + (module == "hidden" and source[0] != "+") for module, _, first, _, source in branch)
        birth = min(births, default=layers)
        columns.append((index, origin[base], birth, min((patch[1] for patch in branch), default=end), end))
        for module, position, first, stop, source in branch:
            is_added = source[0] == "+"
            source = source[is_added:]
            ref = constants[source] if source in constants else origin[source] + position
            if is_added or not isinstance(module, str):
                kind, members = (module, (0,)) if isinstance(module, str) else module
                ref += PART * parts.setdefault((kind, members, is_added), 1 + len(parts))
                module = SITE_OF_PART.get(kind, kind)
            patches += (row, ALL_SITES.index(module), position, first, stop, ref)
    is_read = np.zeros((len(cases), length), dtype=bool)
    for index, case in enumerate(cases):
        is_read[index, case["reads"]] = True
    owners, bases, births, starts, ends = np.array(columns).T
    table: Table = {
        "length": length,
        "span": span,
        "vectors": vectors,
        "parts": list(parts),
        "case": owners,
        "base": bases,
        "is_read": is_read[owners],
        "birth": births,
        "start": starts,
        "end": ends,
        "patches": np.array(patches, dtype=np.int64).reshape(-1, 6),
    }
    return table, where


def take(table: Table, rows: np.ndarray) -> Table:
    """The table of these branches alone."""
    renumbered = np.full(len(table["case"]), -1)
    renumbered[rows] = np.arange(len(rows))
    patches = table["patches"][renumbered[table["patches"][:, 0]] >= 0]
    patches[:, 0] = renumbered[patches[:, 0]]
    return {
        **table,
        "case": table["case"][rows],
        "base": table["base"][rows],
        "is_read": table["is_read"][rows],
        "birth": table["birth"][rows],
        "start": table["start"][rows],
        "end": table["end"][rows],
        "patches": patches,
    }


def first_slot(table: Mapping[str, Any]) -> int:
    """The first number past the refs."""
    return 2 * table["span"] + 1 + len(table["vectors"])


def replacements(table: Table, layer: int) -> np.ndarray:
    """(site, branch, position): the ref or code that patches each activation of this layer, or -1."""
    patches = table["patches"]
    branch, module, position, _, _, ref = patches[(patches[:, 3] <= layer) & (layer < patches[:, 4])].T
    refs = np.full((module.max(initial=len(SITES) - 1) + 1, len(table["case"]), table["length"]), -1)
    refs[module, branch, position] = ref
    return refs


def whole(codes: np.ndarray) -> np.ndarray:
    """The refs that replace the module's whole output, or -1."""
    return np.where(codes < PART, codes, -1)


def is_of_kind(table: Mapping[str, Any], codes: np.ndarray, kinds: tuple[str, ...]) -> np.ndarray:
    """Which codes name a part of one of these kinds."""
    return np.array([False, *(part[0] in kinds for part in table["parts"])])[codes.clip(min=0) // PART]


def base_refs(table: Table) -> np.ndarray:
    """(branch, position): every token's ref in its branch's base run."""
    return table["base"][:, None] + np.arange(table["length"])


def states_at_birth(table: Table, layer: int) -> np.ndarray:
    """(branch, position): the refs of the input of block `layer`, for branches that run no earlier block."""
    hidden = whole(replacements(table, layer - 1)[0])
    return np.where(hidden >= 0, hidden, base_refs(table))
