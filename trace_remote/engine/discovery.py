"""Find the two modules whose outputs a block adds to the residual stream, by watching a real forward pass.

Names can't tell: BLOOM's attention adds the residual itself, and Gemma 2 adds a norm's output. So every module of a
block is a candidate, and the pair for which hidden = previous + attn + mlp wins. A constant factor on either term
(Granite) is allowed, since it changes nothing about replacing that term."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import nnsight
import torch

from trace_remote.engine.sites import first_argument, module_at, tensor_of, with_tensor
from trace_remote.engine.tracing import run_trace

if TYPE_CHECKING:
    from trace_remote.engine.layout import Kind, Layout, Structure


def find_layout(model: Any, structure: Structure, ids: list[int]) -> Layout | str:
    """The verified layout of an nnsight model, or the reason why it has none."""
    # The rows differ in their last token alone, to see that no earlier state depends on it.
    rows = torch.tensor([ids, [*ids[:-1], ids[0]]])
    blocks = structure["blocks"]
    watched = [blocks[kind["layers"][len(kind["layers"]) // 2]] for kind in structure["kinds"]]
    paths = [*watched]
    for block, kind in zip(watched, structure["kinds"], strict=True):
        paths.extend(f"{block}.{name}" for name in kind["children"])
    with model.trace(input_ids=rows, use_cache=False) as tracer:
        # The change of dtype copies each value, before a later in-place sum can alter it.
        cache = nnsight.save(
            tracer.cache(modules=[module_at(model, path) for path in paths], include_inputs=True, dtype=torch.float64)
        )

    modules: Any = {"embedding": structure["embedding"], "head": structure["head"], "hidden": blocks}
    for block, kind in zip(watched, structure["kinds"], strict=True):
        calls = _single_calls(cache, f"{model.path}.{block}")
        sites = _find_sites(calls, kind, structure["named"]) if "" in calls else None
        if sites is None:
            return f"no two modules of {block} give hidden = previous + attn + mlp"
        for role, names in sites.items():
            for layer in kind["layers"]:
                modules.setdefault(role, [None] * len(blocks))[layer] = _paths(blocks[layer], names)

    sizes, problems = run_trace(model, modules, _measure, input_ids=rows)
    layout = modules | sizes | {"heads": structure["heads"], "window": structure["window"]}
    layout |= {"cache": False, "narrows": False}
    problems = problems or run_trace(model, layout, check_silence, input_ids=rows)
    return problems[0] if problems else layout


def _paths(block: str, names: str | list[str] | None) -> Any:
    return [_paths(block, name) for name in names] if isinstance(names, list) else names and f"{block}.{names}"


def _single_calls(cache: Any, block: str) -> dict[str, tuple[Any, Any]]:
    """Input and output of each module of a block that ran once, in the order of their calls; "" is the block."""
    calls = {}
    for path in cache.keys():  # noqa: SIM118 (a cache is no dict)
        if (path == block or path.startswith(block + ".")) and len(cache[path]) == 1:
            calls[path[len(block) + 1 :]] = (first_argument(cache[path].inputs), tensor_of(cache[path].output))
    return calls


def _fit(previous: torch.Tensor, hidden: torch.Tensor, attn: torch.Tensor, mlp: torch.Tensor) -> tuple[float, float]:
    """How far hidden is from previous + a attn + b mlp, for the best a, b > 0, relative to each token's size; and b."""
    before, after, *updates = [x.reshape(-1, hidden.shape[-1]).cpu().double() for x in (previous, hidden, attn, mlp)]
    size = before.norm(dim=1, keepdim=True) + after.norm(dim=1, keepdim=True)
    terms = torch.stack([(update / size).flatten() for update in updates], dim=1)
    change = ((after - before) / size).flatten()
    factors = torch.linalg.pinv(terms.T @ terms) @ (terms.T @ change)
    if not factors.min() > 1e-3:
        return float("inf"), 1.0
    return float((terms @ factors - change).view_as(before).norm(dim=1).max()), round(float(factors[1]), 2)


def _inside(name: str, parent: str) -> bool:
    return name == parent or name.startswith(parent + ".")


def _find_sites(calls: dict[str, tuple[Any, Any]], kind: Kind, named: dict[str, str]) -> dict[str, Any] | None:
    previous, hidden = calls[""]
    order = [name for name in calls if name]

    def is_state(value: Any) -> bool:
        return torch.is_tensor(value) and value.numel() == hidden.numel() and value.shape[-1] == hidden.shape[-1]

    if not is_state(previous):
        return None
    # Of the modules that pass one value along (a projection, its dropout, their parent), keep the outermost.
    candidates = [name for name in order if name in (named.get("attn"), named.get("mlp")) and is_state(calls[name][1])]
    for name in sorted(order, key=lambda name: name.count(".")):
        output = calls[name][1]
        if is_state(output) and not any(output.flatten().equal(calls[seen][1].flatten()) for seen in candidates):
            candidates.append(name)
    fits = [
        (_fit(previous, hidden, calls[attn][1], calls[mlp][1])[0], attn, mlp)
        for attn in candidates
        for mlp in candidates
        if order.index(attn) < order.index(mlp) and not _inside(mlp, attn)
        if named.get("attn", attn) == attn and named.get("mlp", mlp) == mlp
    ]
    if not fits or min(fits)[0] > 0.05:
        return None
    _, attn, mlp = min(fits)

    def weighted_until(site: str) -> list[str]:
        """The modules with matrices that have finished by the time `site` has."""
        earlier = [name for name in order[: order.index(site)] if not _inside(site, name)]
        return [name for name in order if name in kind["weighted"] and (name in earlier or _inside(name, site))]

    attn_side = weighted_until(attn)
    mlp_side = [name for name in weighted_until(mlp) if name not in attn_side]

    def projection(side: list[str], site: str) -> str | None:
        """The last matrix, if the update is its output, at most rescaled by a norm."""
        last = side[-1] if side else ""
        if last not in kind["leaves"] or not is_state(calls[last][1]) or not torch.is_tensor(calls[last][0]):
            return None
        ratio = calls[site][1].reshape(-1, hidden.shape[-1]) / calls[last][1].reshape(-1, hidden.shape[-1])
        normalised = not _inside(last, site) and site not in kind["weighted"]
        return last if normalised or ratio.nan_to_num(1.0).std() < 1e-2 else None

    entries = [name for name in mlp_side if is_state(calls[name][0])]
    readers = [name for name in attn_side[:-1] if name in kind["leaves"] and is_state(calls[name][0])]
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


def _measure(model: Any, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """Inside a trace: the layout's sizes, and what is wrong in any block where hidden is not previous + attn + mlp."""
    sizes = {"embedding_width": module_at(model, layout["embedding"]).output.shape[-1], "tuple_length": []}
    problems = []
    last = None
    for block, attn_path, mlp_path in zip(layout["hidden"], layout["attn"], layout["mlp"], strict=True):
        previous = module_at(model, block).input.clone()
        attn = tensor_of(module_at(model, attn_path).output).clone()
        mlp = tensor_of(module_at(model, mlp_path).output).clone()
        output = module_at(model, block).output
        hidden = tensor_of(output).clone()
        sizes["tuple_length"].append(len(output) if isinstance(output, (tuple, list)) else 0)
        tolerance = max(_tolerance(hidden.dtype), _tolerance(mlp.dtype))
        if not hidden.isfinite().all():
            problems.append(f"{block} overflows in {hidden.dtype}")
        elif hidden.ndim != 3 or len(hidden) != 2:
            problems.append(f"the output of {block} is not (batch, token, width)")
        elif last is not None and not previous.cpu().equal(last.cpu()):
            problems.append(f"the input of {block} is not the output of the block before it")
        elif (fit := _fit(previous, hidden, attn, mlp))[0] > tolerance:
            problems.append(f"hidden = previous + attn + mlp does not hold in {block}")
        elif last is None and attn.reshape_as(hidden).diff(dim=0)[:, :-1].norm() > tolerance * attn.norm():
            problems.append("its tokens see later tokens, so it is an encoder and not a causal model")
        else:
            sizes["update_scale"] = fit[1]
        last = hidden
    logits = module_at(model, layout["head"]).output
    dtype = str(logits.dtype).removeprefix("torch.")
    return sizes | {"width": hidden.shape[-1], "vocabulary": logits.shape[-1], "dtype": dtype}, problems


def check_silence(model: Any, layout: Layout) -> list[str]:
    """Inside a trace: with both updates zeroed, a block must change nothing. Otherwise a patch would not bite."""
    problems = []
    for block, attn, mlp in zip(layout["hidden"], layout["attn"], layout["mlp"], strict=True):
        previous = module_at(model, block).input.clone()
        for site in (module_at(model, attn), module_at(model, mlp)):
            output = site.output
            site.output = with_tensor(output, torch.zeros_like(tensor_of(output)))
        hidden = tensor_of(module_at(model, block).output)
        if (hidden.cpu() - previous.cpu()).float().norm() > _tolerance(hidden.dtype) * previous.float().norm():
            problems.append(f"{block} adds something besides the outputs of {attn} and {mlp}")
    return problems
