"""MEND and KnowledgeEditor: their updates and their training's gradients against an oracle; files; the command."""

import itertools
from pathlib import Path

import families
import pytest
import safetensors.torch
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ndif_server import control
from trained_oracle import Oracle

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.editing.learned import files, training
from trace_remote.editing.learned.examples import split_examples
from trace_remote.editing.learned.network import joined
from trace_remote.engine.changes import product
from trace_remote.engine.editing.gradients import read_gradients, try_updates

METHODS = ["mend", "ke"]
REQUESTS = [
    tr.EditRequest("The capital of {} is", "Peru", "Rome", old="Lima"),
    tr.EditRequest("{} was first developed, long ago, by", "Windows XP", "New Zealand", old="Microsoft"),
]
QUICK = {"size": 6, "batch": 3, "tokens": 200}
SAMPLES = Path(__file__).parent / "editors"


@pytest.fixture(scope="module", autouse=True)
def few_examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "VALIDATION_EXAMPLES", 6)
        patch.setattr(training, "CALIBRATION_EXAMPLES", 8)
        yield


@pytest.fixture(scope="module")
def editor(tiny):
    return tr.train_editor(tiny, "mend", steps=0, **QUICK)


def load(family, seed=0):
    return tr.load(families.build(family, seed), tokenizer=families.tokenizer(bos=family == "opt"), name=family)


def oracle_for(model, layers):
    return Oracle(model.hf, model.tokenizer, [model.layout["mlp_projection"][layer] for layer in layers])


def assert_close(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() < 2e-4 * expected.norm()


def assert_updates(model, edit, method, file):
    """The edit holds the sum of the oracle's updates. KnowledgeEditor makes each on top of those before it."""
    weights = {name: tensor.double() for name, tensor in safetensors.torch.load_file(file).items()}
    oracle = oracle_for(model, edit.history[0]["edited_layers"])
    totals = dict.fromkeys(oracle.matrices, 0)
    for request in REQUESTS:
        for name, update in zip(oracle.matrices, getattr(oracle, method)(weights, *oracle.ids(request)), strict=True):
            totals[name] += update.detach()
            if method == "ke":
                oracle.hf.get_submodule(name).weight.data += oracle.turned(name, update.detach())
    assert edit.changes.keys() == totals.keys()
    for name, total in totals.items():
        assert_close(product(edit.changes[name]), total)


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom"])
def test_updates_are_the_oracles(family, tmp_path):
    model = load(family)
    for method in METHODS:
        editor = tr.train_editor(model, method, steps=0, **QUICK)
        torch.manual_seed(0)
        for weight in editor.weights.network.parameters():  # so that no term is left at 0 or 1
            weight.data += (0.02 if weight.numel() == 3 else 0.3) * torch.randn_like(weight)
        file = editor.save(tmp_path / method)
        assert_updates(model, tr.edit(model, REQUESTS, method=tr.load_editor(file), check=False), method, file)


TEXTS = st.tuples(*(st.lists(st.integers(1, 699), min_size=1, max_size=most) for most in (30, 3)))


@settings(max_examples=5, phases=[Phase.generate])
@given(
    trials=st.lists(st.tuples(st.integers(0, 1), TEXTS, st.booleans()), min_size=1, max_size=6),
    layers=st.sets(st.integers(0, 3), min_size=1).map(sorted),
)
def test_losses_and_their_gradients_are_those_of_whole_matrices(tiny, trials, layers):
    torch.manual_seed(0)
    updates = [[(torch.randn(rank, 32), torch.randn(rank, 48) / 20) for _ in layers] for rank in (1, 3)]
    listed = [{"update": own, "text": text, "is_kept": kept, "weight": 1 + kept} for own, text, kept in trials]
    memo = {}
    tiny.compute(read_gradients, layers, [text for _, text, _ in trials[::2]], memo)
    found = tiny.compute(try_updates, layers, updates, listed, True, memo)

    oracle = oracle_for(tiny, layers)
    leaves = [part.requires_grad_() for update in updates for factors in update for part in factors]
    whole = [[(values.T @ keys).double() for values, keys in update] for update in updates]
    losses = [(oracle.kl if kept else oracle.nll)(*text, whole[own]) for own, text, kept in trials]
    total = sum(loss * trial["weight"] for loss, trial in zip(losses, listed, strict=True))
    assert found["losses"] == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=1e-5)
    expected = torch.autograd.grad(total, leaves, materialize_grads=True)
    assert_close(*(torch.cat([part.flatten() for part in parts]) for parts in (found["gradients"], expected)))


def test_an_untrained_mend_standardises_what_it_was_calibrated_on(tiny, editor):
    drawn = split_examples(tiny, [], 200, lambda *_: None)[0].draw("calibration 0", 8)
    gradients = tiny.compute(read_gradients, editor.layers, [example.edit for example in drawn], {})
    (transform,) = editor.weights.network.transforms
    terms = torch.cat([transform(joined(gradients, index), index) for index in range(3)])
    assert terms.mean(0).abs().max() < 1e-4
    assert terms.std(0, correction=0).tolist() == pytest.approx([1] * 80, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_training_helps_on_other_subjects_and_goes_on_after_a_kill(tiny, method, monkeypatch):
    # One object for all, since a few steps teach no more than that.
    requests = [tr.EditRequest("{} is in", request.subject, "France") for request in tr.read_edits("builtin")]

    def kill(name, done, total):
        if (name, done) == ("training", 6):
            raise KeyboardInterrupt

    def train(**more):
        return tr.train_editor(tiny, method, requests=requests, steps=8, rate=0.06, edit_weight=1, **QUICK, **more)

    (first, last), shown = train().training["validation"], []
    assert last["loss"] < first["loss"] - 0.1
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(progress=kill)
    resumed = train(progress=lambda name, done, total: shown.append(done))
    assert shown == [6, 7, 8]
    assert resumed.training["validation"][-1] == pytest.approx(last, rel=1e-4)


def test_the_clock_ends_training_and_a_worse_editor_is_not_kept(tiny, editor, monkeypatch, caplog):
    monkeypatch.setattr(
        training,
        "time",
        type("Clock", (), dict.fromkeys(["monotonic", "process_time"], itertools.count(0, 10).__next__)),
    )
    wrecked = tr.train_editor(tiny, "mend", minutes=1, rate=100, **QUICK)
    assert (wrecked.training["steps"], wrecked.training["kept_step"], wrecked.label) == (3, 0, editor.label)
    assert "never improved" in caplog.text


def test_validation_shares_no_subject_with_training_and_a_seen_request_is_named(tiny, caplog):
    requests = tr.read_edits("builtin")
    requests += [tr.EditRequest("{} is", request.subject, "Oslo") for request in requests]
    trained_on, held_out = (
        {request.subject for request in part.requests} for part in split_examples(tiny, requests, 200, lambda *_: None)
    )
    assert (len(trained_on), len(held_out), len(trained_on | held_out)) == (14, 2, 16)
    editor = tr.train_editor(tiny, "mend", requests=requests, steps=1, **QUICK)
    tr.edit(tiny, REQUESTS[1], method=editor, check=False)
    assert "flatter" not in caplog.text
    tr.edit(tiny, requests[0], method=editor, check=False)
    assert "flatter" in caplog.text


def test_the_ordinary_checks_apply_and_strength_scales_the_update(tiny, editor):
    with pytest.raises(tr.RefusedEditError, match="the model says"):
        tr.edit(tiny, REQUESTS[1], method=editor, strength=1e-3)
    once, twice = (tr.edit(tiny, REQUESTS[0], method=editor, strength=own, check=False) for own in (None, 2))
    for name, change in once.changes.items():
        assert_close(product(twice.changes[name]), 2 * product(change))


def test_another_model_is_refused(editor):
    with pytest.raises(tr.TraceError, match="another model: its weights differ"):
        tr.edit(load("llama", seed=1), REQUESTS[0], method=editor)


def test_slips_are_named(tiny, editor):
    def train(**options):
        return lambda: tr.train_editor(tiny, options.pop("method", "ke"), **{"steps": 0, **QUICK} | options)

    slips = {
        "choose from mend, ke": train(method="rome"),
        "minutes": train(minutes=-1),
        "steps": train(steps=-1),
        "layer to edit is 4": train(layers=[1, 4]),
        "2 subjects": train(requests=REQUESTS),
        "no edit requests": train(requests=[]),
        "mixture of experts": lambda: tr.train_editor(load("mixtral"), "mend"),
        "has to be trained": lambda: tr.edit(tiny, REQUESTS, method="mend"),
        "give no layer": lambda: tr.edit(tiny, REQUESTS, method=editor, layer=1),
    }
    for words, slip in slips.items():
        with pytest.raises(tr.TraceError, match=words):
            slip()
    with (
        tr.edit(tiny, REQUESTS[0], method=editor, check=False).applied(tiny),
        pytest.raises(tr.TraceError, match="undo"),
    ):
        train()()


def test_other_files_are_neither_read_nor_replaced(tiny, editor, tmp_path, monkeypatch):
    edit = tr.edit(tiny, REQUESTS[0], method=editor, check=False)
    file, edit_file = editor.save(tmp_path / "editor"), edit.save(tmp_path / "edit")
    (tmp_path / "damaged").write_bytes(file.read_bytes()[:-4] + b"0000")
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-4])
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 2)
        editor.save(tmp_path / "later")
    for name, words in {"edit": "not a trained", "damaged": "damaged", "cut": "Can't read", "later": "format"}.items():
        with pytest.raises(tr.TraceError, match=words):
            tr.load_editor(tmp_path / name)
    for save, other in ((editor.save, edit_file), (edit.save, file)):
        with pytest.raises(tr.TraceError, match="not lost"):
            save(other)


@pytest.mark.parametrize("method", METHODS)
def test_a_file_of_format_1_gives_the_oracles_updates(tiny, method):
    file = SAMPLES / f"{method}-format-1.safetensors"
    assert tr.load_editor(file).training["kept_step"] == 16
    assert_updates(tiny, tr.edit(tiny, REQUESTS, method=file, check=False), method, file)


def test_the_command_trains_an_editor_and_edits_with_it(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = [
        "--method",
        "ke",
        "--facts",
        "builtin",
        "--steps",
        "2",
        "--size",
        "4",
        "--tokens",
        "200",
        "--layers",
        "2",
    ]
    assert main(["train-editor", str(tiny_folder), *options]) == 0
    assert "Step 2, validation" in capsys.readouterr().err
    (file,) = tmp_path.glob("ke-editor-*.safetensors")
    request = ["{} is in", "--subject", "Lima", "--new", "Oslo", "--no-check", "--out", "edit.safetensors"]
    main(["edit", str(tiny_folder), *request, "--method", file.name])
    (step,) = tr.load_edit("edit.safetensors").history
    assert (step["method"], step["edited_layers"], step["editor"] in file.name) == ("ke", [2], True)


def test_a_trusted_ndif_server_gives_the_same_editor(trained, monkeypatch):
    if not control.is_up():
        pytest.skip("no NDIF server: start one with `make ndif-up`")
    monkeypatch.setenv("NDIF_HOST", control.HOST)
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", "0")
    monkeypatch.setattr(training, "VALIDATION_EXAMPLES", 1)
    both = trained(), tr.load("openai-community/gpt2", remote=True)
    here, there = (tr.train_editor(model, "ke", steps=1, **QUICK | {"batch": 1}) for model in both)
    assert there.training["validation"][1] == pytest.approx(here.training["validation"][1], abs=1e-3)
    ours, theirs = (tr.edit(model, REQUESTS[0], method=there, check=False) for model in both)
    for name, change in ours.changes.items():
        assert_close(product(theirs.changes[name]), product(change))
