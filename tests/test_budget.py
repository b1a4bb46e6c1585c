"""Under a small budget, long inputs run in small passes and records, and give the oracle's numbers."""

from collections import defaultdict

import families
import numpy as np
import pytest
import torch
from agreement import close

import trace_remote as tr
from trace_remote.backends import jobs as batching
from trace_remote.engine.patching import cases as job
from trace_remote.engine.patching import passes, pieces
from trace_remote.engine.text import scoring as texts
from trace_remote.engine.text.generation import sample_texts
from trace_remote.models.model import PATHS

LENGTH = 80
IDS = np.random.RandomState(0).randint(1, 600, LENGTH).tolist()
BUDGET = {"base": 3 * LENGTH, "block": 3 * LENGTH, "head": 50, "row": 32, "narrow_below": 0.97}
BUDGET["narrow_attention"] = True
CELLS = [(module, layer) for module in ("hidden", "attn", "mlp") for layer in range(4)]


@pytest.fixture(scope="module")
def tiny():
    """A model of its own, since it gets hooks."""
    return tr.load(families.build("llama"), tokenizer=families.tokenizer())


@pytest.fixture
def oracle(tiny):
    return families.oracle_of("llama", tiny.hf)


@pytest.fixture
def sizes(tiny, monkeypatch):
    """What is held while a job runs, by its name."""
    seen = defaultdict(list)

    def note(module, name, size):
        function = getattr(module, name)

        def noting(*args):
            result = function(*args)
            seen[name].append(size(result, *args))
            return result

        monkeypatch.setattr(module, name, noting)

    note(job, "run_base", lambda base, *_: len(base["hidden"][0]) - 1)
    note(job, "tabulate", lambda result, *_: len(result[0]["case"]))
    note(job, "final_states", lambda states, *_: states.shape[0] * states.shape[1])
    note(job, "take", lambda table, *_: table["is_read"].size)
    note(pieces, "draw_noise", lambda noise, *_: len(noise))
    note(texts, "score_together", lambda result, *_: len(result[0]))
    hooks = [
        block.input_layernorm.register_forward_pre_hook(lambda _, args: seen["block"].append(args[0][..., 0].numel()))
        for block in tiny.hf.model.layers
    ]
    with tiny.steady():  # new hooks have the model verified again, and those passes are no part of a job
        seen.clear()
    yield seen
    for hook in hooks:
        hook.remove()


def case_of(branches, span, samples, reads=1):
    return {
        "ids": IDS,
        "corruption": {"start": span[0], "end": span[1], "std": 0.7, "seed": 1},
        "samples": samples,
        "reads": list(range(LENGTH - reads, LENGTH)),
        "targets": [*IDS[LENGTH - reads + 1 :], 5],
        "top_k": 3,
        "branches": branches,
    }


def answer(model, case, path="packed", **budget):
    return model.call(job.run_job, model.layout, BUDGET | budget, path, [case])[0]


def restoring(cells):
    return [("corrupted", ((module, position, layer, layer + 1, "clean"),)) for module, position, layer in cells]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("span", [(0, 2), (2, 70), (75, 77)], ids=["early", "long", "late"])
def test_samples_run_a_few_at_a_time(tiny, oracle, sizes, path, span):
    cells = [(module, span[1] - 1, layer) for module, layer in CELLS]
    found = answer(tiny, case_of([("corrupted", ()), *restoring(cells)], span, samples=7, reads=2), path)
    assert max(sizes["run_base"]) <= BUDGET["base"]
    assert max(sizes["block"]) <= passes.LEEWAY * BUDGET["block"]
    assert sizes["draw_noise"] == [2, 2, 2, 1]
    truth = oracle.fact(IDS[:-1], [IDS[-1], 5], span, 0.7, samples=7)
    close(found["p"], [truth.p()[1:].mean(), *(truth.restored(*cell, window=1) for cell in cells)])
    assert found["top"][0].equal(oracle.logits(IDS, span, truth.noise)[1, -2:].topk(3).indices.int())


def test_swapped_subjects_and_rivals_keep_their_sample(tiny, oracle):
    subjects, rivals, span = [[7, 8], [9, 10], [11, 12]], [20, 21, 22, 23], (74, 76)
    case = case_of([("corrupted", ())], span, samples=7) | {"rivals": rivals}
    case["corruption"]["subjects"] = subjects
    noise = oracle.fact([], [], span, 0.7, samples=7).noise
    swapped = [IDS[:74] + subjects[sample % 3] + IDS[76:] for sample in range(7)]
    log_p = torch.stack([oracle.logits(ids, span, noise)[1 + at, -1] for at, ids in enumerate(swapped)]).log_softmax(1)
    found = answer(tiny, case)
    close(found["p"], log_p[:, 5].exp().mean())
    close(found["log_p"], log_p[:, 5].mean())
    close(found["margin"], (log_p[:, 5] - log_p[range(7), (2 * rivals)[:7]]).mean())
    assert answer(tiny, case | {"rivals": []})["margin"].isnan().all()


def test_every_position_runs_in_small_tables(tiny, oracle, sizes, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_TABLE_BYTES", 20_000)
    monkeypatch.setattr(passes, "MOST_CELLS", 20 * LENGTH)
    cells = [(module, position, layer) for position in range(LENGTH) for module, layer in CELLS]
    found = answer(tiny, case_of(restoring(cells), (70, 72), samples=3))
    assert max(sizes["tabulate"]) < 70
    assert len(sizes["run_base"]) == 5  # the branches before the subject are all one
    assert max(sizes["take"]) <= 20 * LENGTH
    assert max(sizes["block"]) <= passes.LEEWAY * BUDGET["block"]
    truth = oracle.fact(IDS, [5], (70, 72), 0.7, samples=3)
    close(found["p"][::7], [truth.restored(*cell, window=1) for cell in cells[::7]])


def test_a_long_object_is_read_a_few_branches_at_a_time(tiny, oracle, sizes):
    reads, values = 60, torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    branches = [("clean", (("hidden", LENGTH - reads, 3, 4, str(index)),)) for index in range(20)]
    vectors = {str(index): value.tolist() for index, value in enumerate(values)}
    case = case_of(branches, (0, 2), samples=2, reads=reads) | {"vectors": vectors, "rivals": []}
    found = answer(tiny, case)
    assert max(sizes["final_states"]) <= BUDGET["block"]
    for log_p, value in zip(found["log_p"], values, strict=True):
        logits = oracle.logits(IDS, edits=[("hidden", 3, lambda states, value=value: states[:, -reads].copy_(value))])
        expected = logits[0, -reads:].log_softmax(1)[range(reads), case["targets"]].sum()
        np.testing.assert_allclose(log_p, expected, atol=1e-3)


@pytest.mark.parametrize("path", ["packed", "plain"])
def test_heads_and_edges_of_a_long_prompt(tiny, sizes, path):
    heads = [
        ("clean", tuple((("heads", (head,)), at, layer, layer + 1, "zero") for at in range(LENGTH)))
        for layer in range(4)
        for head in range(4)
    ]
    edges = [("clean", ((("edges", tuple(range(count))), LENGTH - 1, 0, 4, "zero"),)) for count in range(1, 70)]
    case = case_of(heads + edges, (0, 1), samples=1) | {"corruption": None}
    found = answer(tiny, case, path)
    assert max(sizes["block"]) <= passes.LEEWAY * BUDGET["block"]
    # `test_closer.py` holds whole rows against hooks.
    close(found["p"], answer(tiny, case, "full", block=10**5)["p"])


def test_an_ordinary_fact_is_not_cut(tiny, sizes):
    tr.restore(tiny, tr.Fact("The capital of {} is", "Peru", "Lima"), noise=tr.Noise(std=0.7))
    assert len(sizes["run_base"]) == 1


def test_a_job_holds_a_bounded_number_of_top_tokens():
    case = case_of([("clean", ())] * 97, (0, 1), samples=1) | {"top_k": 5000}
    jobs = list(batching.batches(map(str, range(100)), lambda _: case, 48, lambda: np.inf, 2000))
    assert sum(map(len, jobs)) == 100
    assert max(map(len, jobs)) * 97 * 5000 <= batching.MOST_TOP_TOKENS


def test_long_texts_are_scored_a_few_at_a_time(tiny, oracle, sizes, monkeypatch):
    monkeypatch.setattr(texts, "MOST_INDEX_BYTES", 130_000)
    continuations = [([first, *IDS[:39]], IDS[39:-1]) for first in range(1, 11)]
    found = tiny.call(texts.score_texts, tiny.layout, BUDGET, continuations)
    assert sizes["score_together"] == [3, 3, 3, 1]
    assert max(sizes["block"]) <= BUDGET["block"]
    for (given, scored), (log_p, _) in zip(continuations, found, strict=True):
        expected = oracle.logits(given + scored)[0, 39:-1].log_softmax(1)[range(40), scored]
        np.testing.assert_allclose(log_p, expected, atol=1e-4)


@pytest.mark.parametrize("length", [10, LENGTH + 2])
def test_long_starts_are_continued_a_few_at_a_time(tiny, oracle, sizes, length):
    samples = [{"start": [first, *IDS[1:]], "length": length, "seed": [0]} for first in range(1, 13)]
    samples.append({"start": [5, 6], "length": 4, "seed": [0]})
    found = tiny.call(sample_texts, tiny.layout, BUDGET, samples, 1)
    assert max(sizes["block"]) <= BUDGET["block"]
    for sample, written in zip(samples, found, strict=True):
        expected = list(sample["start"])
        while len(expected) < sample["length"]:
            expected.append(int(oracle.logits(expected)[0, -1].argmax()))
        assert written == expected
