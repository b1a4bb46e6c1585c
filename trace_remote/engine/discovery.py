"""Find the modules whose outputs a block adds to the residual stream, by watching a real forward pass.

Names can't tell: BLOOM's attention adds the residual itself, and Gemma 2 adds a norm's output. So every module of a
block is a candidate, and the pair for which hidden = previous + attn + mlp wins. A constant factor on either term
(Granite) is allowed, since it changes nothing about replacing that term. If no pair does, other sums are tried. If
none holds, the layout has only the blocks' outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import nnsight
import torch

from trace_remote.engine.embeddings import find_scale, has_token_inputs, read_embeddings
from trace_remote.engine.host import is_sandboxed
from trace_remote.engine.layout import UPDATES
from trace_remote.engine.sites import first_argument, module_at, state_of, tensor_of, with_tensor
from trace_remote.engine.terms import LOOSEST_FIT, candidates_in, find_terms, fit_sum, is_inside, is_state
from trace_remote.engine.tracing import run_trace

if TYPE_CHECKING:
    from trace_remote.engine.layout import Kind, Layout, Structure
    from trace_remote.engine.terms import Calls

_NO_SITES = {"attn": None, "mlp": None, "mlp_entry": None, "attn_projection": None, "mlp_projection": None}


def find_layout(model: Any, structure: Structure, ids: list[int]) -> Layout | str:
    """The verified layout of an nnsight model, or the reason why it has none."""
    # The rows differ in their last token alone, to see that no earlier state depends on it.
    rows = torch.tensor([ids, [*ids[:-1], ids[0]]])
    blocks = structure["blocks"]
    watched = [blocks[kind["layers"][len(kind["layers"]) // 2]] for kind in structure["kinds"]]
    paths = [*watched]
    for block, kind in zip(watched, structure["kinds"], strict=True):
        paths.extend(f"{block}.{name}" for name in kind["children"])
    if is_sandboxed(model):
        paths = [path for path in paths if not path.endswith(tuple(structure.get("split_by_column", ())))]
    with model.trace(input_ids=rows, use_cache=False) as tracer:
        # The change of dtype copies each value, before a later in-place sum can alter it.
        cache = nnsight.save(
            tracer.cache(modules=[module_at(model, path) for path in paths], include_inputs=True, dtype=torch.float64)
        )

    calls = [_single_calls(cache, f"{model.path}.{block}") for block in watched]
    pairs = [_find_sites(*own, structure["named"]) for own in zip(calls, structure["kinds"], strict=True)]
    if None in pairs:
        layout: Layout | str = f"no two modules of {watched[pairs.index(None)]} give hidden = previous + attn + mlp"
    else:
        layout = _verified(model, structure, pairs, rows, is_standard=True)
    if not isinstance(layout, str) or structure["named"].keys() & set(UPDATES):
        return layout
    terms = [find_terms(*own) for own in zip(calls, structure["kinds"], strict=True)]
    if None not in terms and not isinstance(layout := _verified(model, structure, terms, rows), str):
        return layout
    return _verified(model, structure, [{} for _ in watched], rows)


def _verified(
    model: Any, structure: Structure, sites: list[Any], rows: torch.Tensor, is_standard: bool = False
) -> Layout | str:
    """`sites` has each kind of block's modules by their roles, which are all terms unless it `is_standard`."""
    blocks = structure["blocks"]
    layout: Any = {name: structure[name] for name in ("embedding", "head", "heads", "window")}
    layout |= {"hidden": blocks, "terms": [[] for _ in blocks], "is_standard": is_standard}
    layout |= {"cache": False, "narrows": False}
    for kind, found in zip(structure["kinds"], sites, strict=True):
        for layer in kind["layers"]:
            layout["terms"][layer] = list(UPDATES if is_standard else found)
            for role, names in {**_NO_SITES, "attn_inputs": [], **found}.items():
                layout.setdefault(role, [None] * len(blocks))[layer] = _paths(blocks[layer], names)
    if structure.get("may_be_sharded"):
        layout |= run_trace(model, layout, find_scale, rows, input_ids=rows)
    sizes, problems = run_trace(model, layout, _measure, input_ids=rows)
    layout |= sizes
    if not problems and any(layout["terms"]):
        problems = run_trace(model, layout, check_silence, not is_standard, input_ids=rows)
    if not problems and not is_standard:
        layout["lets_through"] = not run_trace(model, layout, check_silence, input_ids=rows)
    return problems[0] if problems else layout


def _paths(block: str, names: str | list[str] | None) -> Any:
    return [_paths(block, name) for name in names] if isinstance(names, list) else names and f"{block}.{names}"


def _single_calls(cache: Any, block: str) -> Calls:
    calls = {}
    for path in cache.keys():  # noqa: SIM118 (a cache is no dict)
        if (path == block or path.startswith(block + ".")) and len(cache[path]) == 1:
            calls[path[len(block) + 1 :]] = (first_argument(cache[path].inputs), tensor_of(cache[path].output))
    return calls


def _find_sites(calls: Calls, kind: Kind, named: dict[str, str]) -> dict[str, Any] | None:
    if "" not in calls or not is_state(calls[""][0], calls):
        return None
    previous, hidden = calls[""]
    order = [name for name in calls if name]
    candidates = candidates_in(calls, (named.get("attn"), named.get("mlp")))
    fits = [
        (fit_sum(previous, hidden, [calls[attn][1], calls[mlp][1]])[0], attn, mlp)
        for attn in candidates
        for mlp in candidates
        if order.index(attn) < order.index(mlp) and not is_inside(mlp, attn)
        if named.get("attn", attn) == attn and named.get("mlp", mlp) == mlp
    ]
    if not fits or min(fits)[0] > LOOSEST_FIT:
        return None
    _, attn, mlp = min(fits)

    def weighted_until(site: str) -> list[str]:
        """The modules with matrices that have finished by the time `site` has."""
        earlier = [name for name in order[: order.index(site)] if not is_inside(site, name)]
        return [name for name in order if name in kind["weighted"] and (name in earlier or is_inside(name, site))]

    attn_side = weighted_until(attn)
    mlp_side = [name for name in weighted_until(mlp) if name not in attn_side]

    def projection(side: list[str], site: str) -> str | None:
        """The last matrix, if the update is its output, at most rescaled by a norm."""
        last = side[-1] if side else ""
        if last not in kind["leaves"] or not is_state(calls[last][1], calls) or not torch.is_tensor(calls[last][0]):
            return None
        ratio = calls[site][1].reshape(-1, hidden.shape[-1]) / calls[last][1].reshape(-1, hidden.shape[-1])
        normalised = not is_inside(last, site) and site not in kind["weighted"]
        return last if normalised or ratio.nan_to_num(1.0).std() < 1e-2 else None

    entries = [name for name in mlp_side if is_state(calls[name][0], calls)]
    readers = [name for name in attn_side[:-1] if name in kind["leaves"] and is_state(calls[name][0], calls)]
    return {
        "attn": attn,
        "attn_inputs": [name for name in readers if calls[name][0].equal(calls[readers[0]][0])],
        "mlp": mlp,
        "mlp_entry": entries[0] if entries else mlp,
        "attn_projection": projection(attn_side, attn),
        "mlp_projection": projection(mlp_side, mlp),
    }


def _tolerance(dtype: torch.dtype) -> float:
    return max(1e-4, 2 * torch.finfo(dtype).eps)


def _terms_of(model: Any, layout: Any, layer: int) -> list[Any]:
    return [module_at(model, layout[name][layer]) for name in layout["terms"][layer]]


def _measure(model: Any, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """Inside a trace: the layout's sizes, and what is wrong in any block that does not hand on the sum of its terms."""
    sizes: dict[str, Any] = {"tuple_length": [], "update_scale": 1.0}
    sizes["embedding_width"] = read_embeddings(model, layout).shape[-1]
    is_standard = layout["is_standard"]
    if not is_standard:
        sizes["has_token_inputs"] = has_token_inputs(module_at(model, layout["hidden"][0]).inputs)
    problems = []
    last = None
    for layer, block in enumerate(layout["hidden"]):
        previous = state_of(module_at(model, block).input).clone()
        terms = [tensor_of(term.output).clone() for term in _terms_of(model, layout, layer)]
        output = module_at(model, block).output
        hidden = state_of(output).clone()
        sizes["tuple_length"].append(len(output) if isinstance(output, (tuple, list)) else 0)
        sizes |= {"streams": len(tensor_of(output))} if tensor_of(output).ndim == 4 else {}
        tolerance = max(_tolerance(value.dtype) for value in (hidden, *terms))
        # Where attention is known, it shows a look ahead more clearly than the sum does.
        mixed = terms[0] if is_standard else hidden
        if not hidden.isfinite().all():
            problems.append(f"{block} overflows in {hidden.dtype}")
        elif hidden.ndim != 3 or len(hidden) != 2 or hidden.shape != previous.shape:
            problems.append(f"the output of {block} is not (batch, token, width)")
        elif last is not None and not previous.cpu().equal(last.cpu()):
            problems.append(f"the input of {block} is not the output of the block before it")
        elif terms and (fit := fit_sum(previous, hidden, terms, not is_standard))[0] > tolerance:
            problems.append(f"hidden = previous + {' + '.join(layout['terms'][layer])} does not hold in {block}")
        elif (last is None or not is_standard) and _looks_ahead(mixed.reshape_as(hidden), tolerance):
            problems.append("its tokens see later tokens, so it is an encoder and not a causal model")
        elif terms:
            sizes["update_scale"] = fit[1]
        last = hidden
    logits = module_at(model, layout["head"]).output
    if logits.shape[-1] < model.output.logits.shape[-1]:
        problems.append(f"{layout['head']} does not give the logits")
    dtype = str(logits.dtype).removeprefix("torch.")
    return sizes | {"width": hidden.shape[-1], "vocabulary": logits.shape[-1], "dtype": dtype}, problems


def _looks_ahead(states: torch.Tensor, tolerance: float) -> bool:
    return bool(states.diff(dim=0)[:, :-1].norm() > tolerance * states.norm())


def check_silence(model: Any, layout: Layout, may_rescale: bool = False) -> list[str]:
    """Inside a trace: with its terms zeroed, a block must change nothing. Otherwise a patch would not bite."""
    problems = []
    for layer, block in enumerate(layout["hidden"]):
        previous = state_of(module_at(model, block).input).clone()
        for site in _terms_of(model, layout, layer):
            output = site.output
            site.output = with_tensor(output, torch.zeros_like(tensor_of(output)))
        hidden = state_of(module_at(model, block).output).cpu()
        expected = previous.cpu().float()
        expected = expected * hidden.float().norm() / expected.norm() if may_rescale else expected
        if not (hidden.float() - expected).norm() <= _tolerance(hidden.dtype) * expected.norm():
            problems.append(f"{block} adds something besides {' and '.join(layout['terms'][layer])}")
    return problems
