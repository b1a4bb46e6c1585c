"""Filters on a store leave out what they name, and nothing else."""

import csv
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.store.run import Run

NOISE = {"noise": 0.5, "samples": 10, "seed": 1, "shared": False}
RUNS = {
    "all": ("restoration", "m", {"positions": "all", "window": 10, **NOISE}),
    "last": ("restoration", "m", {"positions": "subject_last", "window": 1, **NOISE}),
    "severed": ("severing", "m", {"layers": "all", **NOISE}),
    "severed 1": ("severing", "m", {"layers": [1], **NOISE}),
    "severed 2, 10": ("severing", "m", {"layers": [2, 10], **NOISE, "noise": 1.0}),
    "knockout": ("knockout", "m", {"positions": "subject_last", "top": 500}),
    "hooked knockout": ("knockout", "m", {"positions": "subject_last", "top": 500, "state": "12e345678901"}),
    "lens": ("lens", "m", {"top": 20}),
    "patching": ("patching", "m", {"noise": "none"}),
    "own": ("own", "m", {"window": 3, "layers": 7, "noise": "pink"}),
    "other": ("lens", "M.0", {"top": 20}),
    "unedited": ("evaluation", "m", {}),
    "rome 1": ("evaluation", "m + rome layer=1", {"method": "rome", "edited_layers": [1]}),
    "memit": ("evaluation", "m + memit", {"method": "memit", "edited_layers": [1, 2]}),
}


@pytest.fixture
def left_out(tmp_path):
    runs = {name: Run.of(tmp_path, *described) for name, described in RUNS.items()}
    for run in runs.values():
        run.begin([])
        (run.folder / "results-0.nc").touch()
    return lambda where: {name for name, run in runs.items() if run not in tr.open_store(tmp_path, **where).runs}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"positions": "all"}, {"last"}),
        ({"restoration.positions": "subject_last"}, {"all"}),
        ({"top": 20}, set()),
        ({"window": ["10"]}, {"last"}),
        ({"window": [1, 10]}, set()),
        ({"layers": "all"}, {"severed 1", "severed 2, 10"}),
        *(({"layers": value}, {"severed", "severed 1"}) for value in ([10, 2], (2, 10), ["2,10"], "[2, 10]")),
        *(({"edited_layers": value}, {"memit"}) for value in ([1], 1, ["1"], ["[1]"], [[1]], range(1, 2))),
        ({"edited_layers": [1, 2]}, {"rome 1"}),
        ({"edited_layers": [[1], [1, 2]]}, set()),
        ({"noise": "0.50"}, {"severed 2, 10"}),
        ({"noise": "none"}, set()),
        ({"method": "rome"}, {"memit"}),
        ({"method": "none"}, {"memit", "rome 1"}),
        ({"model": "m"}, {"other"}),
        ({"model": "M.0"}, set(RUNS) - {"other"}),
        ({"state": None}, {"hooked knockout"}),
        ({"adapter": "none"}, set()),
        ({"knockout.state": "12e345678901"}, {"knockout"}),
        ({"state": "12e345678901"}, set(RUNS) - {"hooked knockout", "other", "rome 1", "memit"}),
    ],
)
def test_what_a_filter_leaves_out(left_out, where, expected):
    assert left_out(where) == expected


@pytest.mark.parametrize(
    "where", [{"model": ["m", "typo"]}, {"run": "typo"}, {"sate": "none"}, {"model": "M.0", "window": 10}]
)
def test_a_filter_that_names_nothing_is_refused(left_out, where):
    with pytest.raises(tr.TraceError, match="No run has"):
        left_out(where)


def test_a_missing_setting_is_shown_as_none(left_out, tmp_path):
    store = tr.open_store(tmp_path)
    found = {store.differences(run) for run in store.runs if run.experiment == "knockout"}
    assert found == {"state=none", "state=12e345678901"}


def test_a_selection_with_a_rule_takes_the_place_of_one_without(tiny, tiny_facts, tmp_path):
    (made,) = tr.known(tiny, tiny_facts, n=3, store=tmp_path / "made").stored.runs
    settings = {name: value for name, value in made.settings.items() if name != "rule"}
    for count, rule in ((3, {}), (2, {"rule": 2})):
        run = Run.of(tmp_path / "store", "selection", "tiny", settings | rule)
        run.begin([])
        run.add(made.dataset().isel(prompt=slice(count)))
    assert tr.open_store(tmp_path / "store")["selection"].sizes["prompt"] == 2
    assert tr.open_store(tmp_path / "store", rule="none")["selection"].sizes["prompt"] == 3


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """Three facts, each studied, asked in two wordings, and with two edits evaluated."""
    store = tmp_path_factory.mktemp("mixed")
    pairs = (("Peru", "Lima"), ("Chile", "Santiago"), ("Cuba", "Havana"))
    facts = [tr.Fact("The capital of {} is", *pair, "capital", paraphrases=["{} is ruled from"]) for pair in pairs]
    requests = [
        tr.EditRequest(fact.prompt, fact.subject, new, "capital", old=fact.object, paraphrases=fact.paraphrases)
        for fact, new in itertools.product(facts, ("Rome", "Oslo"))
    ]
    tr.sever(tiny, [*facts, replace(facts[0], object="big")], noise=tr.Noise(std=1, samples=1), store=store)
    tr.consistency(tiny, facts, store=store)
    tr.evaluate(tiny, requests, generate=False, store=store)
    return store


@pytest.mark.parametrize(
    ("columns", "counts"),
    [
        ({"object": "Lima", "new": "Rome", "relation": "renamed"}, (1, 1, 1)),
        ({"new": "Rome"}, (2, 1, 1)),
        ({"object": "Lima"}, (1, 1, 2)),
    ],
)
def test_a_report_on_a_file_keeps_all_that_is_about_its_rows(mixed, tmp_path, monkeypatch, columns, counts):
    row = {"prompt": "The capital of {} is", "subject": "Peru", **columns}
    with (tmp_path / "edits.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    written, page = [], SimpleNamespace(sentences=[])
    monkeypatch.setattr(tr.report, "write", lambda results, *args, **options: written.append(results) or page)
    assert main(["report", "--store", str(mixed), "--facts", str(tmp_path / "edits.csv")]) == 0
    assert tuple(written[0][name].sizes["prompt"] for name in ("severing", "consistency", "evaluation")) == counts


def test_a_fact_is_found_under_an_alias(mixed):
    fact = tr.Fact("The capital of {} is", "Peru", "City of Kings", aliases=["Lima"])
    assert list(tr.open_store(mixed).only([fact])["severing"].object.values) == ["Lima"]
