"""Shares, verdicts and their robustness, on models whose answer is known; and the page that shows them."""

import json
import re

import families
import known_answers
import numpy as np
import pytest
import torch
import xarray as xr
from agreement import NOISE, close, own, traced
from known_answers import FACTS

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.models.model import PATHS
from trace_remote.report.explorer import readable

KINDS = {"by-mlp": ("mlp", 12), "by-attention": ("attn", 12), "deeper-by-mlp": ("mlp", 14)}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """The folder in which the command has compared the three."""
    folder = tmp_path_factory.mktemp("comparison")
    for name, kind in KINDS.items():
        for part in known_answers.build(*kind):
            part.save_pretrained(folder / name)
    rows = [{"prompt": f.prompt, "subject": f.subject, "object": f.object, "relation": f.relation} for f in FACTS]
    (folder / "facts.json").write_text(json.dumps([rows[0] | {"object": "moon"}, *rows]))
    (folder / "text.txt").write_text("\n".join(fact.text for fact in FACTS))
    with pytest.MonkeyPatch.context() as patched:
        patched.chdir(folder)
        options = ["--facts", "facts.json", "--corpus", "text.txt", "-k", "1", "--noise", "2", "--samples", "6"]
        assert main(["study", *KINDS, "-n", "12", "--robust", *options]) == 0
    return folder


def test_the_verdict_is_the_known_answer(studied):
    results = dict(tr.open_store(studied / "store"))
    results["knockout"] = tr.analysis.fact_rates(results["knockout"], studied / "text.txt", k=1)
    effects = tr.analysis.early_effects(results).sel(model=list(KINDS))
    shares = tr.analysis.recall_shares(effects)
    assert (shares.finding == xr.DataArray(["mlp", "attn", "mlp"], dims="model")).all()
    assert abs(shares.attn_share - xr.DataArray([0, 100, 0], dims="model")).max() < 5
    assert (tr.analysis.recall_shares(effects, by_relation=True).verdict == shares.verdict).all()
    assert list(tr.analysis.share_differences(effects).verdict.values) == ["less", "alike", "more"]
    assert list(tr.analysis.share_differences(effects, by_relation=True).verdict.values[1]) == ["less", "alike", "more"]
    answer, first, *_ = tr.analysis.verdicts(effects)
    assert "shares differ: 2 of the 3 pairs" in answer and "by-attention leans more" in answer
    assert first.endswith("the larger share goes to the MLPs, by restoration, severing and knockout.")
    text = " ".join(tr.analysis.verdicts(results))
    assert "do not recall facts the same way: 2 of the 3 pairs" in text and text.count("No other choice overturns") == 3
    assert "goes to attention by restoration, severing and knockout" in text
    assert "alike in attention's share" in tr.analysis.verdicts(effects.isel(model=[0, 2]))[0]
    assert results["restoration"].window == "fifth"


def test_the_known_answer_holds_under_every_choice(studied):
    varied = tr.analysis.varied_effects(tr.open_store(studied / "store")).sel(model=list(KINDS))
    assert varied.sel(choice="window of 10").isnull().all()  # every such window holds layer 0, or late layers
    varied = varied.drop_sel(choice="window of 10")
    assert varied.sizes["choice"] == 6 and varied.notnull().all()
    assert tr.analysis.robustness(varied)[:3] == [
        "The models together: some differ under every choice.",
        "by-mlp: more to the MLPs under every choice.",
        "by-attention: more to attention under every choice.",
    ]


def test_choices_that_were_not_tested_are_named(studied):
    varied = tr.analysis.varied_effects({"variation_noise": tr.open_store(studied / "store")["variation_noise"]})
    assert tr.analysis.robustness(varied.sel(model="by-mlp"))[0].endswith(
        "(window of 10, swapped subject, BOS switched)."
    )


def test_late_recall_is_not_called_early(studied):
    hf, tokenizer = known_answers.build("mlp", 12, recalling=8)
    model, noise = tr.load(hf, tokenizer=tokenizer), known_answers.NOISE
    results = {
        "restoration": tr.restore(model, FACTS, positions="subject_last", window=4, noise=noise),
        "severing": tr.sever(model, FACTS, noise=noise),
    }
    results["knockout"] = tr.analysis.fact_rates(tr.knockout(model, FACTS), studied / "text.txt", k=1)
    assert abs(tr.analysis.early_effects(results)).max() < 1e-3
    assert "is unclear" in tr.analysis.verdicts(tr.analysis.early_effects(results))[0]
    weak = tr.analysis.early_effects({"severing": tr.sever(model, FACTS, noise=tr.Noise(std=0.01))})
    assert "Noise barely lowers p(object) in 12 of" in tr.analysis.verdicts(weak)[-1]


def made_up(*means, count=30, spread=0.3):
    """Effects (attn, mlp) of one model, by experiment."""
    values = np.array(means)[:, None] + spread * np.random.default_rng(0).normal(size=(len(means), count, 2))
    coords = {"experiment": ["restoration", "severing", "knockout"], "prompt": range(count), "module": ["attn", "mlp"]}
    return xr.DataArray(values, coords).expand_dims(model=["m"])


@pytest.mark.parametrize(
    ("effects", "words"),
    [
        (made_up((0, 1), (0, 1), (1, 0)), "unclear: the experiments disagree"),
        (made_up((1, 1), (1, 1), (1, 1), spread=0), "unclear: no experiment"),
        (made_up((-1, -0.1), (-1, -0.1), (0, 0)), "unclear: no experiment"),
        (made_up((0, 1), (-1, -1), (-1, -1)), "unclear: there is only restoration"),
        (made_up((0, 1), (0, 1), (0, 1), count=4), "at least 5 facts"),
        (made_up((1, 0), (1, 0), (-1, -1)), "goes to attention, by restoration and severing (knockout can't tell)"),
    ],
)
def test_a_verdict_is_unclear_when_it_is(effects, words):
    assert words in tr.analysis.verdicts(effects)[0]


def test_differences_are_paired():
    first = made_up((1, 2), (1, 2), (1, 2), spread=2)
    second = (first * xr.DataArray([1.1, 1], dims="module")).assign_coords(model=["n"])
    found = tr.analysis.share_differences(xr.concat([first, second], "model"))
    alone = tr.analysis.recall_shares(first)
    assert ((found.high - found.low) < 0.2 * (alone.high - alone.low)).all()
    apart = xr.concat([first.isel(prompt=slice(15)), second.isel(prompt=slice(15, None))], "model", join="outer")
    assert not tr.analysis.share_differences(apart).paired.any()
    disputed = xr.concat(
        [made_up((0, 1), (0, 1), (0, 1)), made_up((1, 0), (1, 0), (0, 1)).assign_coords(model=["n"])], "model"
    )
    assert tr.analysis.verdicts(disputed)[0].endswith("unclear: the experiments disagree.")


def test_facts_are_shared_when_that_leaves_enough(tiny, tiny_facts, caplog):
    by_mlp, forgetful = (tr.load(hf, tokenizer=tokenizer) for hf, tokenizer in map(known_answers.build, ["mlp"] * 2))
    forgetful.hf.model.embed_tokens.weight[2] = forgetful.hf.model.embed_tokens.weight[1]
    shared = tr.known_to_all([by_mlp, forgetful], FACTS, 3)
    assert (shared, list(shared.skipped)) == ([FACTS[0], *FACTS[2:4]], [FACTS[1]])
    assert tr.known_to_all([by_mlp, forgetful], FACTS, 12) is None
    assert "only 11 facts in common" in caplog.text
    forgetful.hf.model.embed_tokens.weight[1] = torch.inf
    assert tr.known_to_all([forgetful, by_mlp], FACTS, 12) == FACTS


@pytest.mark.parametrize(("path", "bos"), list(zip(PATHS, [False, True] * 2, strict=True)))
def test_variations_agree_with_the_oracle(path, bos, tmp_path):
    hf, tokenizer = families.build("llama"), families.tokenizer(bos=bos)
    model, oracle = tr.load(hf, tokenizer=tokenizer, path=path), families.oracle_of("llama", hf)
    answers = {"Zq": "Lima", "Xq": "the", "Xqzzq": "the", "Xz": "Lima"}
    pool = [tr.Fact("The capital of {} is", subject, answer, "capital") for subject, answer in answers.items()]
    fact, truth, donor = pool[0], *(traced(oracle, tokenizer, fact) for fact in pool[:2])

    noisy, swapped, switched = (tr.run(model, experiment, pool) for experiment in tr.variations(pool, NOISE))
    at, last = truth.span[1] - 1, len(truth.prompt) - 1

    def scores(logits):
        log_p = logits[:, last:].log_softmax(-1)[:, range(len(truth.answer)), truth.answer].sum(1)
        return [
            log_p.exp().mean(),
            log_p.mean(),
            (logits[:, last, truth.answer[0]] - logits[:, last, donor.answer[0]]).mean(),
        ]

    ids = truth.prompt + truth.answer[:-1]
    for window, layers in (("fifth", [1]), ("10", range(4))):
        logits = oracle.logits(ids, truth.span, truth.noise, truth._restoring("mlp", at, layers))[1:]
        close(own(noisy, fact).score_restored.sel(restored_window=window, module="mlp", layer=1), scores(logits))
    close(own(noisy, fact).score_severed_alone[0, 0, 1], truth.severed("attn", 0, [1]))
    close(own(noisy, fact).score_below_restored[0, 1], truth.restored("hidden", at, 0))

    clean = []
    oracle.logits(ids, edits=[("attn", 1, lambda states: clean.append(states[0, at].clone()))])
    edit = ("attn", 1, lambda states: states[:, at].copy_(clean[0]))
    found = own(swapped, fact)
    close(found.score_corrupted, scores(oracle.logits(donor.prompt + truth.answer[:-1])))
    close(found.score_restored[:, 0, 0, 1], scores(oracle.logits(donor.prompt + truth.answer[:-1], edits=[edit])))
    assert own(swapped, pool[2]).score_restored.isnull().all()  # no other subject is so long

    other = traced(oracle, families.tokenizer(bos=not bos), fact)
    close(own(switched, fact).score_restored[0, 0, 1, 0], other.restored("mlp", other.span[1] - 1, 0, window=1))


def test_pieces_of_characters_are_named():
    assert readable(["<s>", "In", " \ufffd", "\ufffd", "dź"], "In Łdź") == ["<s>", "In", " ‹Ł›", "‹Ł›", "dź"]


def test_the_page_opens_with_the_answer_and_needs_no_network(studied):
    page = (studied / "store" / "report" / "index.html").read_text()
    assert page.index("do not recall facts the same way") < page.index("<figure>")
    assert not re.search(r"https?://|<link|<script src", page)
    assert "Skipped facts: 1" in page
    for name in ("shares", "restoration", "severing", "objects-rate", "robustness", "total-effects"):
        assert b"/Type3" not in (studied / "store" / "report" / f"{name}.pdf").read_bytes()
    figure = tr.report.share_intervals(tr.analysis.recall_shares(made_up((0, 1), (0, 1), (1, 0))))
    assert figure._repr_png_().startswith(b"\x89PNG")
