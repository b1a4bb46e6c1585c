"""The engine's paths against the oracle, the laws of the methods, and what must not affect a result."""

import copy
from pathlib import Path

import families
import numpy as np
import pytest
import torch
import xarray as xr
from agreement import NOISE, assert_knockout, assert_restoration, assert_severing, close, own, traced
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.engine import tracing
from trace_remote.engine.patching import cases as engine_job
from trace_remote.engine.patching.cases import run_job
from trace_remote.models.model import PATHS

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
ONE_TOKEN = tr.Fact("The capital of {} is", "Peru", "the")
LONG = tr.Fact("As many people who have travelled widely in Asia will tell you, {} is located in", "Kyoto", "Japan")
SHAPES = [
    FACT,
    tr.Fact("{} capital is", "The", "the"),  # one token, at position 0
    tr.Fact("The capital of {}", "Peru", "is Lima"),  # the subject ends the prompt
    tr.Fact("{}", "The", "capital"),
]


@pytest.fixture(scope="module", params=PATHS)
def on_path(request, tiny):
    return tr.load(tiny.hf, tokenizer=tiny.tokenizer, path=request.param)


def truth_of(model, fact, noise=NOISE):
    return traced(families.oracle_of("llama", model.hf), model.tokenizer, fact, noise)


def test_every_path_agrees_with_the_oracle(on_path):
    restored = tr.restore(on_path, SHAPES, window=2, noise=NOISE, direct=True)
    severed = tr.sever(on_path, SHAPES, noise=NOISE, layers=[1, 3])
    for fact in SHAPES:
        assert_restoration(own(restored, fact), truth_of(on_path, fact), window=2)
        assert_severing(own(severed, fact), truth_of(on_path, fact), pinned=[1, 3])


@pytest.mark.parametrize("positions", ["subject_last", "all"])
@pytest.mark.parametrize("readout", ["subject_last", "last"])
def test_every_path_knocks_out_as_the_oracle_does(on_path, positions, readout):
    results = tr.knockout(on_path, SHAPES, span=3, positions=positions, readout=readout, top=8)
    for fact in SHAPES:
        assert_knockout(own(results, fact), truth_of(on_path, fact), on_path, 3, positions, readout)


@st.composite
def cases(draw):
    length = draw(st.integers(2, 7))
    start = draw(st.integers(0, length - 1))
    first_read = draw(st.integers(start, length - 1))
    patches = st.lists(
        st.tuples(
            st.sampled_from(["hidden", "attn", "mlp"]),
            st.integers(0, length - 1),
            st.integers(0, 3),
            st.integers(1, 4),
            st.sampled_from(["clean", "corrupted", "zero"]),
        ),
        max_size=4,
        unique_by=lambda patch: patch[:2],
    )
    # Branches are prefixes of a few patch lists, so that they share work.
    stems = draw(st.lists(patches, min_size=1, max_size=3))
    base = st.sampled_from(["clean", "corrupted"])
    return {
        "ids": draw(st.lists(st.integers(1, 600), min_size=length, max_size=length)),
        "corruption": {"start": start, "end": draw(st.integers(start + 1, first_read + 1)), "std": 0.7, "seed": 1},
        "samples": 2,
        "reads": list(range(first_read, length)),
        "targets": [5] * (length - first_read),
        "top_k": 0,
        "branches": [(draw(base), tuple(stem[:count])) for stem in stems for count in range(len(stem) + 1)],
    }


def oracle_answer(oracle, case, branch):
    corruption = case["corruption"]
    span = (corruption["start"], corruption["end"])
    noise = oracle.fact([], [], span, corruption["std"], case["samples"]).noise
    seen = {}
    sites = [(module, layer) for module in ("hidden", "attn", "mlp") for layer in range(oracle.layers)]
    oracle.logits(
        case["ids"], span, noise, [(*site, lambda x, site=site: seen.update({site: x.clone()})) for site in sites]
    )

    def edit(site, position, source):
        values = {"clean": seen[site][0, position], "corrupted": seen[site][1:, position], "zero": torch.tensor(0)}
        return lambda states: states[1:, position].copy_(values[source])

    base, patches = branch
    edits = [
        (module, layer, edit((module, layer), position, source))
        for module, position, first, stop, source in patches
        for layer in range(first, stop)
    ]
    logits = oracle.logits(case["ids"], span, noise * (base == "corrupted"), edits)
    return float(logits[1:, case["reads"]].softmax(-1)[..., 5].prod(1).mean())


@settings(max_examples=120)
@given(st.lists(cases(), min_size=1, max_size=3), st.sampled_from(PATHS), st.integers(1, 200), st.integers(1, 20))
def test_any_branches_in_passes_of_any_size(tiny, cases, path, tokens, row):
    budget = {"base": tokens, "block": tokens, "head": tokens, "row": row, "narrow_below": 1.0}
    budget["narrow_attention"] = bool(row % 3)
    oracle = families.oracle_of("llama", tiny.hf)
    for case, answer in zip(cases, tiny.call(run_job, tiny.layout, budget, path, cases), strict=True):
        close(answer["p"], [oracle_answer(oracle, case, branch) for branch in case["branches"]])


def test_laws_of_restoration(on_path):
    result = own(tr.restore(on_path, ONE_TOKEN), ONE_TOKEN)
    effects = tr.analysis.effects(result)
    assert result.subject_start > 0
    assert effects.total != 0
    assert (effects.indirect.isel(position=slice(int(result.subject_start))) == 0).all()
    close(result.p_restored.sel(module="hidden")[-1, -1], result.p_clean)

    silent = tr.restore(on_path, ONE_TOKEN, noise=tr.Noise(std=0))
    close(silent.p_corrupted, silent.p_clean)


def test_law_of_severing(on_path):
    ends_with_subject = tr.Fact("The capital of {}", "Peru", "is")
    last = tr.sever(on_path, [FACT, ends_with_subject]).isel(model=0, layer=-1)
    close(last.p_severed[0], [last.p_corrupted[0]] * 2)
    close(last.p_severed[1], [last.p_clean[1]] * 2)


def test_a_result_does_not_depend_on_its_company(tiny):
    for experiment in (tr.restore, tr.sever):
        alone = own(experiment(tiny, FACT), FACT)
        for facts in ([LONG, FACT], [FACT, ONE_TOKEN, LONG, FACT]):
            xr.testing.assert_allclose(own(experiment(tiny, facts), FACT), alone, rtol=1e-4, atol=0)


def test_facts_have_their_own_noise_unless_it_is_shared(tiny):
    # What follows the subject can't change the subject's own states, so only the draws can.
    first, second = (tr.Fact(f"{{}} {rest}", "Peru", "the") for rest in ("is", "was"))

    def seeds(noise):
        encoding = tiny.tokens.encode(first.text, len(first.prompt), first.subject_span)
        return [noise._wire(tiny, fact, encoding, {"noise_std": 1.0})["corruption"]["seed"] for fact in (first, second)]

    assert seeds(tr.Noise())[0] != seeds(tr.Noise())[1]
    assert seeds(tr.Noise(shared=True)) == [1, 1]
    p = [float(tr.sever(tiny, first, noise=tr.Noise(seed=seed)).p_corrupted.item()) for seed in (1, 1, 2)]
    assert p[0] == p[1] != p[2]


def test_sigma_is_the_std_of_the_embedding_modules_output_without_bos():
    hf, tokenizer = families.build("gemma2"), families.tokenizer(bos=True)
    subjects = ["Peru", "Roman Republic", "Peru"]
    ids = torch.tensor([token for subject in subjects for token in tokenizer(subject)["input_ids"][1:]])
    result = tr.sever(tr.load(hf, tokenizer=tokenizer), FACT, noise=tr.Noise(subjects=subjects))
    assert result.noise_std == pytest.approx(3 * hf.get_input_embeddings()(ids).std(correction=0).item(), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_kernels_change_neither_numbers_nor_the_callers_model(name, kernels):
    hf, tokenizer = families.build(name), families.tokenizer()
    untouched = copy.deepcopy(hf)
    model = tr.load(hf.train(), tokenizer=tokenizer)
    result = own(tr.restore(model, FACT, window=3, noise=NOISE), FACT)
    assert_restoration(result, traced(families.oracle_of(name, untouched), tokenizer, FACT), window=3)
    assert all(module.training for module in hf.modules())
    assert all(parameter.requires_grad for parameter in hf.parameters())
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")
    ids = torch.arange(6)[None]
    assert hf.eval()(ids).logits.equal(untouched(ids).logits)


def test_weights_changed_in_place_are_noticed(tmp_path):
    hf = families.build("llama")
    model = tr.load(hf, tokenizer=families.tokenizer())
    tr.sever(model, FACT, noise=NOISE, store=tmp_path)
    weight = hf.model.layers[1].mlp.down_proj.weight.data
    weight.copy_(weight.flip(0))
    assert_severing(own(tr.sever(model, FACT, noise=NOISE, store=tmp_path), FACT), truth_of(model, FACT))
    assert len(tr.open_store(tmp_path).runs) == 2


def test_running_out_of_memory_retries_smaller(tiny, monkeypatch):
    model = tr.load(tiny.hf, tokenizer=tiny.tokenizer)
    run_packed, refusals = engine_job.run_packed, []

    def small_memory(model, layout, base, steps, *args):
        steps = list(steps)
        if max(step["state"].size for step, _ in steps if step) > most:
            refusals.append(1)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run_packed(model, layout, base, steps, *args)

    monkeypatch.setattr(engine_job, "run_packed", small_memory)
    most = 40
    assert_restoration(own(tr.restore(model, FACT, window=10, noise=NOISE), FACT), truth_of(model, FACT), window=10)
    assert refusals
    most = 0
    with pytest.raises(tr.TraceError, match="out of memory on the smallest pass"):
        tr.restore(model, FACT)


def test_a_trace_that_forgets_an_edit_fails(tiny):
    path, ids = tiny.layout["mlp_projection"][1], torch.tensor([[1, 2, 3]])
    edited = tiny.layout | {"changes": {path: (torch.ones_like(tiny.hf.get_submodule(path).weight),)}}

    def logits(model, layout, stop):
        tracing.apply_changes(model, layout, stop=stop)
        return model.output.logits

    def run(layout, stop):
        return tiny.call(lambda model: tracing.run_trace(model, layout, logits, stop, input_ids=ids))

    assert not torch.allclose(run(edited, None), run(tiny.layout, (0, "")))
    with pytest.raises(RuntimeError, match=f"logits ignored the edit of {path}"):
        run(edited, (1, "mlp"))


def test_every_trace_starts_in_run_trace():
    """Only two traces come before there is a layout, and so before there can be an edit."""
    sources = Path(tr.__file__).parent.rglob("*.py")
    starts = [source.name for source in sources for _ in range(source.read_text().count("model.trace("))]
    assert sorted(starts) == ["discovery.py", "host.py", "tracing.py"]


def test_an_overflow_is_refused_and_not_stored(tiny, tmp_path):
    model = tr.load(copy.deepcopy(tiny.hf).half(), tokenizer=tiny.tokenizer)
    with pytest.raises(tr.TraceError, match="overflowed in float16"):
        tr.restore(model, FACT, noise=tr.Noise(std=1e6), store=tmp_path)
    assert not list(tmp_path.rglob("*.nc"))


def test_positions_that_were_not_restored_are_nan(tiny):
    whole, part = (own(tr.restore(tiny, FACT, positions=where), FACT) for where in ("all", "subject_last"))
    last = int(whole.subject_end) - 1
    close(part.p_restored[:, last], whole.p_restored[:, last])
    assert np.isnan(part.p_restored.drop_sel(position=last)).all()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda model: tr.restore(model, FACT, positions="subject"),
        lambda model: tr.restore(model, FACT, window=0),
        lambda model: tr.restore(model, []),
        lambda model: tr.restore(model, "facts.csv"),
        lambda model: tr.restore(model, FACT, noise=tr.Noise(samples=10**6)),
        lambda model: tr.restore(model, FACT, noise=tr.Noise(std=float("nan"))),
        lambda model: tr.restore(model, tr.Fact("word " * 2000 + "{} is", "Peru", "Lima")),
        lambda model: tr.sever(model, FACT, layers=[4]),
        lambda model: tr.knockout(model, FACT, readout="first"),
    ],
)
def test_a_mistake_gets_one_line(tiny, mistake):
    with pytest.raises(tr.TraceError) as error:
        mistake(tiny)
    assert "\n" not in str(error.value)
