"""The controls against the oracle, and the verdict on models whose answer is known."""

import functools

import families
import known_answers
import numpy as np
import pytest
import xarray as xr
from agreement import NOISE, close, own, traced
from known_answers import FACTS

import trace_remote as tr

KINDS = {
    "later-mlp": {"module": "mlp", "recalling": 2},
    "later-attention": {"module": "attn", "recalling": 2},
    "first-mlp": {"module": "mlp", "recalling": 0},
    "first-attention": {"module": "attn", "recalling": 0},
    "copying": {"module": "mlp", "recalling": 2, "copying": True},
    "late-mlp": {"module": "mlp", "recalling": 5},
}


@functools.cache
def model_of(kind):
    hf, tokenizer = known_answers.build(**KINDS[kind])
    return tr.load(hf, tokenizer=tokenizer, name=kind)


@functools.cache
def controls(kind):
    return tr.run(model_of(kind), tr.Controls(known_answers.NOISE), FACTS)


@pytest.mark.parametrize(("name", "path"), [("llama", "packed"), ("llama", "plain"), ("gpt_neox", "packed")])
def test_controls_agree_with_the_oracle(name, path):
    hf, tokenizer = families.build(name, num_hidden_layers=6), families.tokenizer()
    fact = tr.Fact("The capital of {} is", "Peru", "Lima")
    found = own(tr.run(tr.load(hf, tokenizer=tokenizer, path=path), tr.Controls(NOISE), fact), fact)
    truth = traced(families.oracle_of(name, hf), tokenizer, fact)
    at, other = truth.span[1] - 1, {"attn": ["mlp"], "mlp": ["attn"], "both": []}

    def expected(restored, layers, pinned):
        """Pins are written in every layer, and the restored values over them."""
        pins = {"nothing": [], "other": other[restored], "rest": ["attn", "mlp"]}[pinned]
        edits = [edit for module in pins for edit in truth._pinning(module, at, range(6))]
        modules = ["attn", "mlp"] if restored == "both" else [restored]
        return truth.p(edits + [edit for module in modules for edit in truth._restoring(module, at, layers)])[1:].mean()

    stages = {"first": [0], "later": [1, 2], "early": [0, 1, 2], "late": [3, 4, 5]}
    cells = found.p_stage.to_series().dropna()
    assert len(cells) == 23
    close(cells, [expected(restored, stages[stage], pinned) for restored, stage, pinned in cells.index])
    cells = found.p_single.to_series().dropna()
    assert len(cells) == 24
    close(cells, [expected(module, [layer], pinned) for module, layer, pinned in cells.index])


@pytest.mark.parametrize(
    ("kind", "supplier", "said", "unsaid"),
    [
        ("later-mlp", "mlp", ["restores 0% of", "After it, the MLPs supply", "there is MLP 2"], ["directly"]),
        ("later-attention", "attn", ["After it, attention supplies", "there is attention 2"], ["directly"]),
        ("first-mlp", "neither", ["its MLP supplies the fact directly", "After it, neither"], ["feeds"]),
        ("first-attention", "neither", ["its attention supplies the fact directly", "After it, neither"], ["feeds"]),
        (
            "copying",
            "mlp",
            ["with the MLPs pinned, so it mainly feeds them", "After it, the MLPs supply"],
            ["directly"],
        ),
        ("late-mlp", "neither", ["After it, neither", "In layers 4 to 7, the MLPs restore"], ["directly"]),
    ],
)
def test_the_verdict_is_the_known_answer(kind, supplier, said, unsaid):
    assert tr.known(model_of(kind), FACTS, 12) == FACTS
    assert tr.analysis.control_effects(controls(kind)).supplier.item() == supplier
    text = " ".join(tr.analysis.verdicts(controls(kind)))
    assert [words for words in [*said, "On 12 facts", "In layers 1 to 3"] if words not in text] == [], text
    assert [words for words in unsaid if words in text] == [], text


def test_a_window_takes_a_copying_attention_for_recall_and_the_verdict_does_not():
    model, noise = model_of("copying"), known_answers.NOISE
    results = {"restoration": tr.restore(model, FACTS, positions="subject_last", window=3, noise=noise)}
    by_window = tr.analysis.aie(results["restoration"]).sel(module="attn", role="subject_last", layer=1)
    assert by_window.low > 0.1
    assert tr.analysis.recall_shares(results).attn_share < 5
    assert "don't say how large" in tr.analysis.verdicts(results)[1]
    text = " ".join(tr.analysis.verdicts(results | {"controls": controls("copying")}))
    assert "So it needs the first block and works mainly through the MLPs." in text
    assert "the larger share there goes to the MLPs by restoration" in text


def test_an_experiment_that_disagrees_is_in_the_headline():
    other = tr.sever(model_of("later-attention"), FACTS, noise=known_answers.NOISE).assign_coords(model=["later-mlp"])
    headline = tr.analysis.verdicts({"controls": controls("later-mlp"), "severing": other})[0]
    assert headline.endswith("But by severing, the larger share goes to attention.")


def test_too_few_facts_or_no_corruption_give_no_finding():
    few = controls("later-mlp").isel(prompt=slice(9))
    assert tr.analysis.verdicts(few)[0] == "later-mlp is unclear: it takes at least 10 facts to say, and it has 9."
    silent = tr.run(model_of("later-mlp"), tr.Controls(tr.Noise(std=0, samples=1)), FACTS)
    assert tr.analysis.verdicts(silent)[0] == "later-mlp is unclear: noise does not clearly lower p(object)."


def test_one_odd_fact_makes_no_finding():
    odd = controls("first-mlp").copy(deep=True)
    odd["p_clean"][0, 1:] = odd.p_corrupted[0, 1:] + 0.2
    odd["p_stage"].loc[{"restored": "attn", "stage": "later", "prompt": odd.prompt[0]}] = odd.p_clean[0, 0].item()
    found = tr.analysis.control_effects(odd)
    assert found.share.sel(restored="attn", stage="later", pinned="other") > 20
    assert found.supplier == "unclear"


def test_the_other_direction_gives_the_same_answer():
    found = tr.run(model_of("later-mlp"), tr.Controls(known_answers.NOISE, direction="noise"), FACTS)
    assert tr.analysis.control_effects(found).supplier == "mlp"
    assert "corrupting states" in tr.analysis.verdicts(found)[-1]


def test_the_verdict_says_what_the_variations_overturn():
    def varied(kind):
        runs = tr.variations(FACTS, known_answers.NOISE)
        return {run.name: tr.run(model_of(kind), run, FACTS).assign_coords(model=["later-mlp"]) for run in runs}

    results = {"controls": controls("later-mlp")} | varied("later-mlp")
    assert tr.analysis.verdicts(results)[-1] == (
        "No other choice overturns this. The verdict holds with the log-probability, the logit difference, swapped "
        "subjects and BOS switched."
    )
    few = {name: run if name == "controls" else run.isel(prompt=slice(9)) for name, run in results.items()}
    assert tr.analysis.verdicts(few)[-1].endswith("so they test nothing yet.")
    results["variation_swap"] = varied("later-attention")["variation_swap"]
    del results["variation_bos"]
    headline, *_, last = tr.analysis.verdicts(results)
    assert headline.endswith("That changes with swapped subjects.")
    assert last.startswith("With swapped subjects, after the first block, attention supplies the fact.")
    assert last.endswith("it was not tested with BOS switched.")


def test_models_are_compared_by_the_parts_of_their_total_effects():
    joined = tr.join_models([controls(kind) for kind in ("later-mlp", "later-attention", "first-mlp")])
    pairs = tr.analysis.control_differences(joined)
    assert pairs.paired.all() and list(pairs.part.values) == ["first block", "later attention", "later MLPs"]
    assert pairs.finding.values.tolist() == [
        ["alike", "less", "more"],
        ["less", "alike", "more"],
        ["less", "more", "alike"],
    ]
    assert tr.analysis.verdicts(joined)[0].startswith("These models do not recall facts the same way: 3 of the 3")
    twins = joined.isel(model=[0, 0]).assign_coords(model=["a", "b"])
    assert tr.analysis.verdicts(twins)[0].startswith("These models recall facts in much the same way")


def test_equal_models_are_seldom_said_to_differ():
    """Four models' facts come from one skewed population, so that all 18 differences are chance."""
    like, chance, differing = controls("later-mlp").isel(model=[0] * 4), np.random.default_rng(0), 0
    like = like.assign_coords(model=list("abcd"))
    for _ in range(6):
        total = chance.uniform(0.1, 0.9, like.p_clean.shape)
        stage = total[..., None, None, None] * chance.beta(0.6, 1.5, like.p_stage.shape)
        drawn = like.assign(p_clean=like.p_clean.copy(data=total), p_stage=like.p_stage.copy(data=stage))
        drawn["p_corrupted"] = xr.zeros_like(like.p_corrupted)
        differing += bool(tr.analysis.control_differences(drawn).finding.isin(["more", "less"]).any())
    assert differing <= 1


def test_an_effect_that_a_pin_barely_lowers_is_not_said_to_feed_others():
    """It is just over a tenth of the total effect by itself, and just under with the pins."""
    found = controls("later-mlp").copy(deep=True)
    for pinned, share in {"nothing": 0.11, "other": 0.09, "rest": 0.09}.items():
        cell = {"restored": "attn", "stage": "first", "pinned": pinned}
        found["p_stage"].loc[cell] = found.p_corrupted + share * (found.p_clean - found.p_corrupted)
    text = " ".join(tr.analysis.verdicts(found))
    assert "with all that token's later terms pinned." in text and "feeds" not in text


def test_a_strong_window_that_the_early_stage_misses_is_in_the_headline():
    def headline(kind):
        restoration = tr.restore(model_of(kind), FACTS, positions="subject_last", window=1, noise=known_answers.NOISE)
        return tr.analysis.verdicts({"controls": controls(kind), "restoration": restoration})[0]

    assert "supply much. But the MLPs of layer 5 restore" in headline("late-mlp")
    assert headline("first-mlp").endswith("supply much.")
