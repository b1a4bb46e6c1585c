"""A method is a class with named options, a user can write one, and the sweep chooses its settings well."""

import json
from dataclasses import dataclass

import pytest
import torch

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.editing import tuning
from trace_remote.editing.texts import model_cache

REQUESTS = [
    tr.EditRequest("{} is in", "Peru", "is", old="of", paraphrases=["See {}, in"], neighbours=["Lima lies at"]),
    tr.EditRequest("A city called {}", "Kyoto", "in", old="the", paraphrases=["{} has"], neighbours=["Osaka was"]),
]
QUICK = {"tokens": 120, "check": False}


@pytest.fixture(autouse=True)
def few_texts(monkeypatch):
    monkeypatch.setattr("trace_remote.editing.texts.PREFIX_LENGTHS", (3, 3, 6))
    monkeypatch.setattr(tuning, "read_edits", lambda name: REQUESTS)


@dataclass(frozen=True)
class Rigged(tr.Method):
    """Pushes the last state of chosen prompts towards the new object, and leaves the request's other prompts alone.

    `layer` only picks the prompts: at 0 none, at 1 the request's own, and from 2 on its paraphrase too. If it `leaks`,
    layer 3 and any push above 4 reach the neighbour as well.
    """

    push: float | None = None
    leaks: bool = True

    strength_option = "push"
    depths = (0, 0.25, 0.5, 0.75)
    strengths = (0.3, 0.01, 1.0, 8.0)
    together = False

    def sites(self, context):
        return [(3, "mlp")]

    def propose(self, context, requests):
        (request,), model, matrix = requests, context.model, context.matrix_name((3, "mlp"))
        keys, states = [], []
        with (
            model.projections()[matrix].register_forward_pre_hook(lambda _, given: keys.append(given[0][0, -1])),
            model.hf.model.norm.register_forward_pre_hook(lambda _, given: states.append(given[0][0, -1])),
        ):
            for prompt in (request.prompt, *request.paraphrases, request.neighbours[0][0]):
                model.hf(**model.tokenizer(prompt, return_tensors="pt"))
        (new,), (old,) = (model.tokenizer.encode(f" {answer}") for answer in (request.object, request.old))
        towards = model.hf.lm_head.weight[new] - model.hf.lm_head.weight[old]
        reached = torch.tensor([self.layer >= 1, self.layer >= 2, self.leaks and (self.layer == 3 or self.push > 4)])
        sizes = self.push * reached * torch.stack(states).norm(dim=1)
        return {matrix: ((towards / towards.norm())[:, None], (torch.stack(keys).pinverse() @ sizes)[None])}


@pytest.mark.parametrize(("leaks", "best"), [(True, (2, 1.0)), (False, (3, 8.0))])
def test_the_sweep_chooses_the_best_setting_that_does_not_leak(tiny, monkeypatch, leaks, best):
    monkeypatch.setattr(tuning, "damage", lambda model: 1.0)
    chosen = tr.Editor(Rigged(leaks=leaks)).on(tiny).method
    assert (chosen.layer, chosen.push) == best


def test_the_sweep_rejects_a_setting_that_wrecks_the_model(tiny, monkeypatch):
    def damage(model):
        return 2.0 if next(iter(model.changes.values()))[1].norm() > 2 * sound else 1.0

    context = tr.Editor(Rigged(layer=2, push=1.0)).on(tiny)
    sound = next(iter(context.propose(REQUESTS[:1]).values()))[1].norm()
    monkeypatch.setattr(tuning, "damage", damage)
    assert tr.Editor(Rigged(layer=2, leaks=False)).on(tiny).method.push == 1.0


@pytest.mark.parametrize(
    ("method", "by_name"),
    [
        (tr.Rome(layer=1, clamp=4, key="mean"), {"method": "rome", "layer": 1, "strength": 4, "key": "mean"}),
        (tr.Memit(module="attn", layer=1, clamp=2), {"method": "memit", "module": "attn", "layer": 1, "clamp": 2}),
        (tr.FineTuning(layer=1, rate=7e-4), {"method": "ft", "layer": 1, "strength": 0.7}),
        (tr.BoundedFineTuning(layer=1, bound=5e-4), {"method": "ft-l", "layer": 1, "strength": 0.5}),
    ],
)
def test_a_class_and_its_name_give_one_edit_and_one_run(tiny, tmp_path, method, by_name):
    ways = [{"method": method}, by_name]
    first, second = (tr.edit(tiny, REQUESTS[0], **way, **QUICK) for way in ways)
    assert (first.label, first.history) == (second.label, second.history)
    for way in ways:
        tr.evaluate(tiny, REQUESTS[0], generate=False, store=tmp_path, **way, **QUICK)
    assert tr.open_store(tmp_path)["evaluation"].sizes["model"] == 2


def test_the_defaults_keep_the_settings_and_the_sweeps_name_that_stores_and_caches_hold(tiny):
    (step,) = tr.edit(tiny, REQUESTS[0], method=tr.Memit(), **QUICK).history
    assert list(step)[:10] == [
        "method", "module", "edited_layers", "strength", "statistics", "key", "check", "caution", "guard_from",
        "guard_full",
    ]  # fmt: skip
    assert list(step)[10:] == ["on_top_of", "damage", "requests"]
    assert (model_cache(tiny) / "sweep-memit-1d2c276008277f83.json").exists()


def test_another_option_is_recorded_and_makes_another_run(tiny, tmp_path):
    for steps in (20, 3):
        method = tr.Rome(layer=1, clamp=4, steps=steps)
        tr.evaluate(tiny, REQUESTS[0], generate=False, store=tmp_path, method=method, **QUICK)
    stored = tr.open_store(tmp_path)["evaluation"]
    label = "tiny + rome layer=1 strength=4 tokens=120 check=False"
    usual, short = (stored.sel(model=name).compute() for name in (label, f"{label} steps=3"))
    assert "steps" not in json.loads(usual.metadata.item()) and json.loads(short.metadata.item())["steps"] == 3
    assert not usual.nll_rewrite.equals(short.nll_rewrite)


def test_the_command_sets_an_option(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["edit", str(tiny_folder), "{} is in", "--subject", "Peru", "--new", "Asia", "--method", "ft-l"]
    command += ["--layer", "1", "--no-check", "--out", "edit", "--set", "bound=1e-3", "--set"]
    main([*command, "steps=2"])
    edit = tr.load_edit("edit")
    assert (edit.history[0]["steps"], edit.history[0]["strength"]) == (2, 1)
    assert next(iter(edit.changes.values()))[0].abs().max() == pytest.approx(2 * 1e-3 / 4, rel=0.01)
    assert main([*command, "clamp=2"]) == 1
    assert "An option of ft-l is 'clamp': choose from" in capsys.readouterr().err
    assert main(["evaluate", str(tiny_folder), "--set", "steps=2"]) == 1
    assert "name one with --method" in capsys.readouterr().err


@dataclass(frozen=True)
class Constant(tr.Method):
    """It has no strength, no repair and no sweep."""

    shape: tuple[int, int] = (32, 48)

    def propose(self, context, requests):
        return {context.matrix_name(self.site): (torch.full(self.shape, 1e-6, dtype=torch.float64),)}


def test_a_users_method_is_checked_saved_and_scored(tiny, tmp_path):
    with pytest.raises(tr.RefusedEditError, match="the model says"):
        tr.edit(tiny, REQUESTS[0], method=Constant(layer=1))
    edit = tr.load_edit(tr.edit(tiny, REQUESTS[0], method=Constant(), layer=1, check=False).save(tmp_path / "edit"))
    assert edit.label.startswith("constant-") and edit.history[0]["options"] == '{"shape": [32, 48]}'
    assert edit.changes["model.layers.1.mlp.down_proj"][0].dtype == torch.float32
    scored = tr.evaluate(tiny, REQUESTS, generate=False, store=tmp_path / "store", method=Constant(layer=1))
    assert list(scored.refused.sel(model="tiny + constant layer=1").values) == [1, 1]


def test_a_users_method_whose_code_changes_gets_another_run(tiny, tmp_path):
    class Doubled(Constant):
        name = "constant"

        def propose(self, context, requests):
            return {matrix: (2 * change,) for matrix, (change,) in super().propose(context, requests).items()}

    for method in (Constant(layer=1), Doubled(layer=1), Constant(layer=1)):
        tr.evaluate(tiny, REQUESTS[0], generate=False, store=tmp_path, method=method, check=False)
    assert len(list(tmp_path.glob("evaluation/tiny-constant-*"))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give its layer"),
        ({"layer": 1, "strength": 2}, "has no strength"),
        ({"layer": 1, "shape": (48, 32)}, r"does not fit the model: .*\(32, rank\) and \(rank, 48\)"),
        ({"layer": 1, "shape": torch.ones(2)}, "can't be recorded"),
    ],
)
def test_slips_in_a_users_method_are_explained(tiny, options, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.edit(tiny, REQUESTS[0], method=Constant(), **options)
