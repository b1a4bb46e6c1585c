"""Slips with figures, analyses and own experiments work, or are told what to write."""

import inspect
import io
from dataclasses import replace

import numpy as np
import pytest
from rich.table import Column, Table
from rich.text import Text

import trace_remote as tr
from trace_remote.cli import console
from trace_remote.experiments.experiment import CLEAN, scoring_case

NOISE = tr.Noise(std=1, samples=1)
FUNCTIONS = {
    name: function
    for module in (tr.analysis, tr.report)
    for name in module.__all__
    if callable(function := getattr(module, name)) and name not in ("write", "similarity")
}
NEED_SEVERAL = ("share_differences", "control_differences", "grouped")
NEED_SEVERAL += ("sequence_scores", "sequence_curves", "sequence_rows")
"""Models, groups or edits, which this store lacks."""


@pytest.fixture(scope="module")
def store(tiny, tiny_facts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    facts = [replace(fact, source="builtin", paraphrases=["Of {}:"]) for fact in tiny_facts[:2]]
    experiments = [tr.Restoration(window=1, noise=NOISE), tr.Severing(NOISE), tr.Knockout(top=20), tr.Lens()]
    experiments.append(tr.Controls(NOISE))
    for experiment in [*experiments, tr.HeadKnockout(), tr.EdgeKnockout(), tr.variations(facts, NOISE)[0]]:
        tr.run(tiny, experiment, facts, store=folder)
    tr.patch_paths(tiny, tr.Pair("The X is in", "The Z is in", "city", "of"), store=folder)
    tr.consistency(tiny, facts, store=folder)
    tr.evaluate(tiny, tr.read_edits("builtin")[:2], generate=False, store=folder)
    return tr.open_store(folder)


@pytest.fixture(scope="module")
def inputs(store):
    """Every raw result, every analysis's output, and some things that are neither."""
    raw = {name: store[name].compute() for name in store}
    analyses = {name: FUNCTIONS[name] for name in tr.analysis.__all__ if name in FUNCTIONS}
    outputs = [analyse(raw) for name, analyse in analyses.items() if name not in NEED_SEVERAL]
    return [*raw.values(), *outputs, raw["restoration"].p_restored, "store", None, {}, {"restoration": raw["lens"]}]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_anything_passed_works_or_is_refused_in_one_line(name, store, inputs):
    if name not in NEED_SEVERAL:
        FUNCTIONS[name](store["restoration"].isel(prompt=0) if name == "fact_maps" else store)
    for given in inputs:
        try:
            FUNCTIONS[name](given)
        except tr.TraceError as error:
            assert "\n" not in str(error)


def test_a_refusal_says_what_to_write(store, tmp_path):
    aie = tr.analysis.aie(store)
    with pytest.raises(tr.TraceError, match=r"tr\.analysis\.severed_aie\(severing\)"):
        tr.report.severing_bars(aie)
    with pytest.raises(tr.TraceError, match=r"\.sel\(model='a'\)"):
        tr.report.restoration_maps(aie.isel(model=[0, 0]).assign_coords(model=["a", "b"]))
    for wrong in (aie, {"restoration": aie}, {"mine": store["restoration"]}, "store"):
        with pytest.raises(tr.TraceError):
            tr.report.write(wrong, tmp_path)
    assert "top tokens" in tr.report.write(store["lens"], tmp_path).read_text()


def test_options_are_keyword_only_unless_the_manual_gives_them_by_position():
    positional = {"objects_rate": 4, "fact_rates": 4, "edit_scores": 2, "early_effects": 2, "drop_rate": 2}
    positional |= {"write": 2, "export": 2, "grouped": 2}
    for name, function in (FUNCTIONS | {"write": tr.report.write, "export": tr.Store.export}).items():
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        assert kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) == positional.get(name, 1), name


class Own(tr.Experiment):
    name = "own"

    def __init__(self, dims, labels, values):
        self.dims, self.named, self.values = dims, labels, values

    def settings(self):
        return {}

    def labels(self):
        return self.named

    def plan(self, model, fact, encoding, prepared):
        return scoring_case(encoding, [CLEAN])

    def label(self, model, encoding, answer):
        return self.values


PAIR = {"p": np.zeros(2)}


@pytest.mark.parametrize(
    ("dims", "labels", "values", "words"),
    [
        ({"p": ("module",)}, {}, PAIR, "def labels"),
        ({"p": ("module",)}, {"module": ["hidden", "attn", "mlp"]}, PAIR, "3 labels"),
        ({"p": ("module",)}, {"module": ["mlp", "mlp"]}, PAIR, "distinct labels"),
        ({"p": ("module",)}, {"module": "ab"}, PAIR, "distinct labels"),
        ({"p": ("site",)}, {"module": ["hidden", "mlp"]}, PAIR, "no variable's dims"),
        ({}, {}, PAIR, "name each of its axes"),
        ({"p": ("layer", "head")}, {}, PAIR, "name each of its axes"),
        ({"p": "layer"}, {}, PAIR, "write a tuple"),
        ({"p": ("prompt",)}, {}, PAIR, "in use"),
        ({"p": ("position",)}, {}, PAIR, "make them equal"),
        ({"p": ("layer",), "q": ("layer",)}, {}, PAIR | {"q": np.zeros(3)}, "make them equal"),
    ],
)
def test_labels_and_dims_must_fit_the_values(tiny, tiny_facts, dims, labels, values, words):
    with pytest.raises(tr.TraceError, match=words):
        tr.run(tiny, Own(dims, labels, values), tiny_facts[0])


def test_own_labels_are_kept_and_never_mixed_with_others(tiny, tiny_facts, tmp_path):
    def run(modules, fact):
        return tr.run(tiny, Own({"p": ("module",)}, {"module": modules}, PAIR), fact, store=tmp_path)

    assert list(run(["mlp", "hidden"], tiny_facts[0]).module.values) == ["mlp", "hidden"]
    with pytest.raises(tr.TraceError, match="different labels"):
        run(["attn", "mlp"], tiny_facts[1])


@pytest.mark.parametrize("name", ["out", "err"])
def test_control_characters_are_shown_as_text(name, monkeypatch):
    terminal, text = getattr(console, name), "a\x1b]0;x\x9b2J\u202eb\ud800"
    monkeypatch.setattr(terminal, "_file", io.StringIO())
    table = Table(Column(Text(text)), text, box=None)
    table.add_row(Text(text, style="bold"), text)
    terminal.print(text + "\r\a", soft_wrap=True)
    terminal.print(Text.assemble((text, "red"), "!"))
    terminal.print(table)
    shown = terminal.file.getvalue()
    assert shown.count(r"a\x1b]0;x\x9b2J\u202eb\ud800") == 6
    assert shown.replace("\n", "").isprintable()


def test_an_error_is_one_line(capsys):
    console.fail(tr.TraceError("a\nnote: b\x1b[2J"))
    assert capsys.readouterr().err == "error: a\\nnote: b\\x1b[2J\n"
