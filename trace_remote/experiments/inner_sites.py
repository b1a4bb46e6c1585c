"""Whether a model has heads, queries, keys, values and neurons that can be told apart, and how large they are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trace_remote.errors import TraceError
from trace_remote.experiments.block_terms import require_standard

if TYPE_CHECKING:
    from trace_remote.models.model import Model


def require_attention(model: Model, heads: bool) -> None:
    require_standard(model, "Heads and edges")
    if not model.heads or (heads and not all(model.layout["attn_projection"])):
        raise TraceError(
            f"Some layers of {model.name} have no ordinary attention, so its heads and edges can't be told apart: "
            "restore or knock out whole modules."
        )


def require_qkv(model: Model) -> None:
    """Complete the model's layout with the places of its queries, keys and values."""
    from trace_remote.engine.qkv import find_qkv  # torch, which naming a patch should not load

    if "qkv" in model.layout:
        return
    require_attention(model, heads=True)
    modules = dict(model.root.named_modules())

    def normed(path: str) -> str:
        """OLMo 2 normalises all its queries together, so only after that norm does each belong to one head."""
        norm = path.removesuffix("_proj") + "_norm"
        return norm if norm in modules else path

    candidates = [[paths, list(map(normed, paths))] for paths in model.layout["attn_inputs"]]
    if (found := model.call(find_qkv, model.layout, candidates)) is None:
        raise TraceError(
            f"The queries, keys and values of {model.name} can't be told apart by head, as when they come from one "
            "compressed vector or a sandbox runs a sharded model: patch the heads' outputs."
        )
    model.layout["qkv"] = found


def sharing_heads(model: Model, layer: int, part: str) -> list[tuple[int, ...]]:
    """For each head, all the heads that a patch of this part of it reaches."""
    if part == "output":
        return [(head,) for head in range(model.heads)]
    require_qkv(model)
    groups = [tuple(heads) for _, stretches in model.layout["qkv"][layer] for kind, heads in stretches if kind == part]
    return [next(group for group in groups if head in group) for head in range(model.heads)]


def _inputs(model: Model, path: str) -> int:
    from trace_remote.engine.matrices import matrix_shape

    return matrix_shape(model.root.get_submodule(path))[1]


def head_width(model: Model, layer: int) -> int:
    require_attention(model, heads=True)
    return _inputs(model, str(model.layout["attn_projection"][layer])) // model.heads


def neuron_count(model: Model, layer: int) -> int:
    require_standard(model, "Neurons")
    if (path := model.layout["mlp_projection"][layer]) is None:
        raise TraceError(
            f"The MLP in layer {layer} of {model.name} has no single set of neurons, as in a mixture of experts: use "
            "its whole output."
        )
    return _inputs(model, path)
