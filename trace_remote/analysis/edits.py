"""The scores of edits, from the dataset of an evaluation."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis import margins
from trace_remote.analysis.edited_text import References, fluency, is_same_answer
from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import along, by_model, summarise

_SHARES = {
    "accuracy": "accuracy_rewrite",
    "accuracy_paraphrase": "accuracy_paraphrase",
    "accuracy_neighbour": "accuracy_neighbour",
    "agreement": "agreement_neighbour",
    "portability": "accuracy_portability",
}
"""Scores that are shares of tokens, each with its stored variable."""
_DIVERGENCES = {"NKL": "kl_neighbour", "NKL_plus": "kl_plus"}
_PREFERENCES = {"rewrite": "E{}", "paraphrase": "P{}", "neighbour": "N{}", "plus": "N{}_plus"}
"""For each kind of prompt, the name of its scores S and M."""
SCORES = (
    *("S", "ES", "EM", "PS", "PM", "NS", "NM", "GE", "RS", "exact", "exact_paraphrase", "NS_plus", "NM_plus"),
    *(*_DIVERGENCES, *_SHARES, "multi_hop", "free", "free_paraphrase"),
)
BY_KIND = "portability_on_"
_BOUNDS = dict.fromkeys(("EM", "PM", "NM", "NM_plus"), (-100, 100)) | dict.fromkeys(("GE", *_DIVERGENCES), (0, np.inf))


def edit_scores(evaluation: Results, corpus: Any = None) -> xr.Dataset:
    """The scores of edits, as the manual's page on evaluation defines them.

    - CounterFact's: `S`, `ES`, `EM`, `PS`, `PM`, `NS`, `NM`, `GE` and `RS`.
    - Those of CounterFact+: `NS_plus`, `NM_plus`, `NKL` and `NKL_plus`.
    - zsRE's shares of tokens: `accuracy`, `accuracy_paraphrase`, `accuracy_neighbour` and `agreement`.
    - By greedy decoding: `exact` and `exact_paraphrase`; and by free generation, `free` and `free_paraphrase`.
    - Of an edit's consequences: `multi_hop` and `portability`. If the portability questions have kinds, each kind has a
      score too, such as `portability_on_reasoning`.

    A request whose edit was refused is a miss wherever an answer should have changed. A prompt on which the model
    overflowed is a miss too. A score is NaN if no request has what it needs.

    Args:
        evaluation: What `tr.evaluate` returns, or a store that holds it.
        corpus: Paragraphs about the new objects, as `read_corpus` takes them. Without a corpus there is no RS.

    Returns:
        A dataset by model, with each score times 100. Each has a 95% interval, such as `ES_low` to `ES_high`, and a
        count of the requests that have what the score needs, such as `ES_n`; `multi_hop_n` counts cases. There are
        also `n_requests`, `n_refused`, `n_overflowed` and `worst_damage`.

    Examples:
        >>> unedited = tr.evaluate(model, tr.read_edits("builtin")[:2], generate=False)
        >>> tr.analysis.edit_scores(unedited).n_requests.item()
        2
    """
    evaluation = dataset_of(evaluation, "evaluation", dims=("target", "paraphrase", "neighbour", "generation"))
    # What any model could score is there to be scored. As a rule the unedited model is among them.
    scored = evaluation[["nll_rewrite", "nll_neighbour"]].reset_coords(drop=True).notnull().any("target").compute()
    scored = scored.any("model") if "model" in scored.dims else scored
    scored = scored if "prompt" in scored.dims else scored.expand_dims(prompt=[evaluation.prompt.item()])
    references = None if corpus is None else References(corpus, set(evaluation.object.values.ravel()))
    named = evaluation.portability_kind.values.flat if "portability_kind" in evaluation else ()
    kinds = {BY_KIND + kind: kind for kind in sorted({kind for kind in named if kind and isinstance(kind, str)})}

    def scores(results: xr.Dataset) -> xr.Dataset:
        results = _with_every_variable(results.drop_vars(["metadata", "n_layers"]).compute())
        asked = _asked(results, scored.sel(prompt=results.prompt.values))
        shares, overflowed = _forced_scores(results, asked)
        is_made = (results.refused == 0) & _is_sound(results)
        shares |= _written_scores(results, asked, references) | {"multi_hop": _by_case(results, is_made)}
        for name, kind in kinds.items():
            shares[name] = (
                results.accuracy_portability.where(results.portability_kind == kind).mean("question") * is_made
            )
        values = 100 * xr.Dataset(shares).astype(float)
        counts = values.count("prompt")
        counts["S"] = counts[["ES", "PS", "NS"]].to_dataarray().min()
        found: dict[str, xr.DataArray] = {}
        for name in (*SCORES, *kinds):
            if name == "S":
                score = along("prompt", name, margins.harmonic_mean, values.ES, values.PS, values.NS)
            else:
                score = summarise(values[name], name, bounds=_BOUNDS.get(name, (0.0, 100.0)), is_score=True)
            found |= {name: score[name], f"{name}_low": score.low, f"{name}_high": score.high}
            found[f"{name}_n"] = counts[name]
        found |= {"n_refused": results.refused.sum(), "n_overflowed": overflowed.sum()}
        found["worst_damage"] = results.damage.where(results.damage.notnull() | ~overflowed, np.inf).max()
        return xr.Dataset(found).assign(n_requests=results.sizes["prompt"])

    return by_model(scores, evaluation)


def _with_every_variable(results: xr.Dataset) -> xr.Dataset:
    """An evaluation from release 0.3.0 has only CounterFact's measurements. It gets NaN for the others."""
    names = (*_SHARES.values(), *_DIVERGENCES.values(), "accuracy_plus", "exact_multi_hop", "case", "free_rewrite")
    blanks = dict.fromkeys(names, np.nan * results.refused)
    blanks |= {"nll_plus": np.nan * results.nll_neighbour, "free_paraphrase": np.nan * results.exact_paraphrase}
    return results.assign({name: values for name, values in blanks.items() if name not in results})


def _by_request(values: xr.DataArray) -> xr.DataArray:
    return values.mean([dim for dim in values.dims if dim != "prompt"])


def _is_sound(results: xr.Dataset) -> xr.DataArray:
    return results.nll_rewrite.sel(target="new", drop=True).notnull()


def _asked(results: xr.Dataset, scored: xr.Dataset) -> dict[str, xr.DataArray]:
    """Which prompts each request has. A NaN can't tell: it is both the padding, and what an overflow leaves."""
    neighbours = scored.nll_neighbour | (
        scored.neighbour < scored.neighbour.where(scored.nll_neighbour).max("neighbour")
    )
    # A request that no model could score is taken to have a neighbour, unless none of the others has one.
    unknown = ~scored.nll_rewrite & ~neighbours.any("neighbour")
    neighbours |= unknown & (neighbours.any() | (scored.sizes["neighbour"] > 1))
    return {
        "rewrite": results.exact_rewrite.notnull(),
        "paraphrase": results.exact_paraphrase.notnull(),
        "neighbour": neighbours,
        "plus": results.accuracy_plus.notnull().broadcast_like(neighbours),
    }


def _forced_scores(results: xr.Dataset, asked: dict[str, xr.DataArray]) -> tuple[dict[str, Any], xr.DataArray]:
    """One model's scores under teacher forcing for each request, and whether it overflowed.

    NaN is a score that a request can't have.
    """
    made, overflowed = results.refused == 0, xr.zeros_like(results.refused, dtype=bool)
    scores, can_score = {}, {"portability": made & _is_sound(results)}
    for prompts, pattern in _PREFERENCES.items():
        sign = 1 if prompts in ("rewrite", "paraphrase") else -1
        new, old = (results[f"nll_{prompts}"].sel(target=target, drop=True).astype(float) for target in ("new", "old"))
        has_rival = asked[prompts] & ((results.old != "") | (sign < 0))
        is_broken = (asked[prompts] & new.isnull()) | (has_rival & old.isnull())
        overflowed |= is_broken.any([dim for dim in new.dims if dim != "prompt"])
        can_score[prompts] = ~is_broken & (made | (sign < 0))
        scores[pattern.format("S")] = ((sign * old > sign * new) & can_score[prompts]).where(has_rival)
        scores[pattern.format("M")] = (sign * (np.exp(-new) - np.exp(-old))).fillna(0).where(has_rival)
    for name, variable in (_SHARES | {"exact": "exact_rewrite", "exact_paraphrase": "exact_paraphrase"}).items():
        scores[name] = results[variable] * can_score[variable.partition("_")[2]]
    scores |= {name: results[variable] for name, variable in _DIVERGENCES.items()}
    return {name: _by_request(values) for name, values in scores.items()}, overflowed


def _written_scores(results: xr.Dataset, asked: dict[str, xr.DataArray], references: References | None) -> dict:
    """One model's scores for each request, from the text that it wrote."""
    texts = [[text for text in row if text] for row in results.generated.transpose("prompt", ...).values]
    entropies = [np.mean([fluency(text) for text in row]) if row else np.nan for row in texts]
    likeness = [
        references.likeness(name, row) if references and row else np.nan
        for name, row in zip(results.object.values, texts, strict=True)
    ]
    scores = {
        name: results.refused.copy(data=np.array(values, dtype=float)) * _is_sound(results)
        for name, values in (("GE", entropies), ("RS", likeness))
    }
    # An empty answer is a miss, unless the model was not asked to write.
    has_answered = scores["GE"].notnull() & results.accuracy_rewrite.notnull()
    for name, prompts in (("free", "rewrite"), ("free_paraphrase", "paraphrase")):
        is_right = xr.apply_ufunc(np.vectorize(is_same_answer), results[f"free_{prompts}"], results.object)
        scores[name] = _by_request((is_right & (results.refused == 0)).where(asked[prompts] & has_answered))
    return scores


def _by_case(results: xr.Dataset, is_made: xr.DataArray) -> xr.DataArray:
    """Whether each multi-hop case passes, under the first of its requests alone."""
    passes = (results.exact_multi_hop * is_made).to_series()
    cases = results.case.to_series()
    return is_made.copy(data=passes.groupby(cases).transform("min").where(~cases.duplicated()).to_numpy(dtype=float))
