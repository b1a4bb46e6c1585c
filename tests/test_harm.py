"""An edit that passes leaves other subjects alone, and long work survives a kill."""

import errno
from pathlib import Path

import families
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.editing import contrasts, harm, lookalikes, retries, texts
from trace_remote.editing.goals import goal_of
from trace_remote.editing.methods import value_editing
from trace_remote.editing.texts import model_cache
from trace_remote.engine.changes import product

DISTIL = "distilbert/distilgpt2"
SETTINGS = {"layer": 1, "strength": 4, "tokens": 4000}
TOWER = tr.EditRequest("{} is located in the city of", "Eiffel Tower", "Las Vegas", old="Paris")
TOWERS = ["CN Tower", "Sears Tower", "Willis Tower", "Shanghai Tower"]


@pytest.fixture(scope="module")
def model():
    return tr.load(DISTIL, device_map="cpu")


def written(model, prompt, tokens=3):
    ids = model.tokenizer(prompt, return_tensors="pt").input_ids
    text = model.hf.generate(ids, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
    return model.tokenizer.decode(text[0, ids.shape[1] :]).strip()


def reached(model, edit, request, subjects):
    with edit.applied(model):
        assert written(model, request.prompt).startswith(request.object)
        prompts = [request.prompt.replace(request.subject, subject) for subject in subjects]
        return sum(written(model, prompt).startswith(request.object) for prompt in prompts)


@pytest.mark.parametrize(
    ("request_", "others"),
    [
        (TOWER, TOWERS),
        (tr.EditRequest("{} is located in", "France", "Asia"), ["Spain", "Canada", "Boston", "Brazil", "Italy"]),
        (tr.EditRequest("{}'s area of work is", "Pierre Curie", "medicine"), ["Marie Curie", "Irene Curie"]),
        (tr.EditRequest("{} was a citizen of", "Henry VIII", "Japan"), ["Edward VIII", "Charles VIII", "Henry VII"]),
    ],
    ids=["look-alikes", "one token", "surname", "numbered"],
)
def test_a_leaky_edit_is_made_more_gently(model, request_, others):
    assert reached(model, tr.edit(model, request_, probe=False, **SETTINGS), request_, others) >= 2
    edit = tr.edit(model, request_, **SETTINGS)
    assert reached(model, edit, request_, others) <= 1
    (made,) = edit.requests
    assert made["guarded"] and made["strength"] == edit.history[0]["strength"]
    probe = made["probes"][-1]
    assert written(model, probe["prompt"]).startswith(probe["before"])
    with edit.applied(model):
        assert written(model, probe["prompt"]).startswith(probe["after"])


def test_fine_tuning_that_spreads_is_refused_and_can_still_be_scored(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = ["--subject", TOWER.subject, "--new", TOWER.object, "--method", "ft", "--layer", "3", "--strength", "2"]
    assert main(["edit", DISTIL, TOWER.prompt, *options]) == 1
    shown = capsys.readouterr()
    assert "would spread" in shown.err and "Germany is located in the city of" in shown.out
    assert not list(tmp_path.iterdir())
    request = tr.EditRequest(TOWER.prompt, TOWER.subject, TOWER.object, old="Paris", neighbours=["The Louvre is in"])
    for probe, refused in ((None, 0), (True, 1)):
        scored = tr.evaluate(model, request, generate=False, method="ft", layer=3, strength=2, probe=probe)
        assert scored.refused.values[1] == refused


def test_neighbours_are_probes_in_an_edit_and_never_in_its_evaluation(model, monkeypatch):
    asked, replies = set(), harm.replies
    monkeypatch.setattr(harm, "replies", lambda *args: asked.update(tuple(ids) for ids, _ in args[1]) or replies(*args))
    request = tr.EditRequest("{} is in the city of", "The Louvre", "Rome", old="Paris", neighbours=["The Seine is in"])
    neighbour = tuple(model.tokens.plain("The Seine is in"))
    tr.evaluate(model, request, generate=False, method="rome", probe=True, **SETTINGS)
    assert asked and neighbour not in asked
    tr.edit(model, request, **SETTINGS)
    assert neighbour in asked


def test_text_that_loops_is_seen(model):
    request = tr.EditRequest("{} is located in", "France", "Asia")
    stutter = tr.EditRequest("{} is located in", "France", "Asia Asia Asia Asia Asia")
    edit = tr.edit(model, stutter, method="ft", layer=4, strength=2, check=False)
    starts = [(request, start) for start in harm._starts(model, request)]
    assert not harm._loops(model, starts)
    with edit.applied(model):
        assert "Asia Asia Asia" in harm._loops(model, starts)[starts[0]]


def test_requests_that_keep_doing_harm_are_left_out_of_a_batch(model, monkeypatch):
    requests, harms = tr.read_edits("builtin")[:3], harm.Prober.harms

    def looping(self, changes, group):
        found = harms(self, changes, group)
        return {
            request: harm.Harm(found[request].probes[:1], "a a a a" * (request == requests[1])) for request in group
        }

    monkeypatch.setattr(harm.Prober, "harms", looping)
    edit = tr.edit(model, requests, method="memit", layer=2, strength=1.5, tokens=4000)
    assert "would loop" in edit.requests[1]["failed"] and edit.requests[1]["strength"] == 1.5 / 4
    assert edit.history[0]["strength"] == 1.5
    with edit.applied(model):
        assert written(model, requests[0].prompt).startswith(requests[0].object)
        assert not written(model, requests[1].prompt).startswith(requests[1].object)


def test_the_history_gives_the_strength_that_was_used(model, monkeypatch):
    damages = iter([2.0])
    monkeypatch.setattr(retries, "damage", lambda model: next(damages, 1.0))
    edit = tr.edit(model, tr.EditRequest("{} is in the city of", "The Louvre", "Rome"), probe=False, **SETTINGS)
    assert edit.history[0]["strength"] == edit.requests[0]["strength"] == 2


def test_an_object_must_end_where_a_word_ends(model):
    request = tr.EditRequest("The Second World War ended in", "Second World War", "19")
    longer = tr.edit(model, tr.EditRequest(request.prompt, request.subject, "19th"), probe=False, **SETTINGS)
    with longer.applied(model):
        assert written(model, request.prompt).startswith("19th")
        assert tr.evaluate(model, request, generate=False).exact_rewrite.item() == 0
        # The model gives the object's token already, so an edit that is too weak to matter must not pass.
        with pytest.raises(tr.RefusedEditError, match="the model says '19th'"):
            tr.edit(model, request, probe=False, **SETTINGS | {"strength": 1e-3})
        repaired = tr.edit(model, request, method="ft", layer=3, strength=0.5, probe=False)
        with repaired.applied(model):
            assert written(model, request.prompt).startswith("19.")
    assert repaired.requests[0]["repairs"] == 1


WORDS = st.text("abcXYZé", min_size=1, max_size=5)


@given(st.lists(WORDS, min_size=1, max_size=4), st.sampled_from(["{} is", "Where is {}? In", "A city: {}"]))
def test_probes_and_guards_are_other_subjects_in_the_same_template(tiny, words, template):
    request = tr.EditRequest(template, " ".join(words), "Rome")
    probes, guards = lookalikes.probes(tiny, request, {request.subject}), lookalikes.guards(tiny, request)
    before, after = template.split("{}")
    assert request.prompt not in probes and not probes.keys() & {guard.prompt for guard in guards}
    assert all(prompt.startswith(before) and prompt.endswith(after) for prompt in probes)
    alike = [
        prompt[len(before) : -len(after) or None].split() for prompt, kind in probes.items() if kind == "look-alike"
    ]
    if len(words) > 2:
        assert all(other[-1] == words[-1] or other[:-1] == words[:-1] for other in alike)


@given(st.lists(WORDS, min_size=1, max_size=4), st.sampled_from(["{} is", "Where is {}? In", "A city: {}"]))
def test_contrasts_hold_neither_the_edited_sentence_nor_a_test_or_a_probe(tiny, words, template):
    tests = {"paraphrases": ["Rome has"], "neighbours": [("Rome lacks", "Lima")]}
    request = tr.EditRequest(template, " ".join(words), "Rome", old="Lima", **tests)
    plain = goal_of(tiny, request, ())
    goal = contrasts.with_contrasts(tiny, request, plain, ["So. "])
    assert goal == contrasts.with_contrasts(tiny, tr.EditRequest(template, request.subject, "Rome"), plain, ["So. "])
    assert goal["topics"] and goal["mentions"]
    for row in goal["topics"] + goal["mentions"]:
        assert tiny.tokens.text(row["ids"][: row["at"] + 1]).endswith(request.subject)
        assert f"{request.prompt} Rome" not in tiny.tokens.text(row["ids"][: len(row["ids"]) - row["reads"] + 1])
    strangers = {stranger.prompt for stranger in lookalikes.strangers(tiny, request)}
    assert not strangers & {request.prompt, *lookalikes.probes(tiny, request, ())}


class KilledError(Exception):
    pass


def kill_at(step, count):
    def progress(name, done, total):
        if name == step and done >= count:
            raise KilledError

    return progress


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(texts, "PREFIX_LENGTHS", (3, 3, 6))
    model = tr.load(families.build("llama", seed=7), tokenizer=families.tokenizer())
    model.facts_at_once = 8
    return model


@pytest.fixture
def optimised(monkeypatch):
    goals = []
    for name in ("find_shifts", "find_specific_shifts"):
        find = getattr(value_editing, name)
        monkeypatch.setattr(value_editing, name, lambda *args, find=find: goals.extend(args[4]) or find(*args))
    return goals


@pytest.mark.parametrize(("method", "step"), [("rome", "editing"), ("memit", "optimising")])
def test_a_long_edit_goes_on_after_a_kill(small, optimised, method, step):
    requests = tr.read_edits("builtin")[:6]
    options = {"method": method, "layer": 1, "strength": 2, "tokens": 100, "check": False}
    unbroken = tr.edit(small, requests, **options)
    with pytest.raises(KilledError):
        tr.edit(small, requests, progress=kill_at(step, 4), **options)
    optimised.clear()
    resumed = tr.edit(small, requests, **options)
    assert len(optimised) == 2
    assert resumed.history == unbroken.history
    assert all(product(change).equal(product(unbroken.changes[path])) for path, change in resumed.changes.items())
    assert not list(model_cache(small).glob("unfinished-*"))


def test_a_sweep_and_its_text_go_on_after_a_kill(small, optimised, monkeypatch):
    monkeypatch.setattr("trace_remote.editing.tuning.read_edits", lambda name: tr.read_edits(name)[:2])
    samples, sample = [], texts.sample_texts
    monkeypatch.setattr(texts, "sample_texts", lambda *args: samples.extend(args[3] * (args[4] > 5)) or sample(*args))
    options = {"tokens": 4000, "check": False}
    for step, count in (("writing text", 64), ("sweep", 3)):
        with pytest.raises(KilledError):
            tr.edit(small, TOWER, progress=kill_at(step, count), **options)
    assert len(samples) == 100
    optimised.clear()
    tr.edit(small, TOWER, **options)
    assert len(optimised) == 2 + 1  # the last of four trials, and the edit


@pytest.mark.parametrize(
    "command",
    [
        ["edit", "absent", TOWER.prompt, "--subject", "Eiffel Tower", "--new", "Rome", "--out", "file/edit"],
        ["edit", "absent", TOWER.prompt, "--subject", "Eiffel Tower", "--new", "Rome", "--out", "x" * 300],
        ["edit", "absent", TOWER.prompt, "--subject", "Eiffel Tower", "--new", "Rome", "--export", "file/a/b"],
        ["evaluate", "absent", "--out", "file"],
        ["study", "absent", "--out", "file/report"],
        ["heads", "absent", "--store", "file"],
    ],
)
def test_a_path_that_cannot_be_written_is_found_before_the_model_is_loaded(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main(command) == 1
    assert capsys.readouterr().err.startswith("error: Can't write")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_an_export_to_a_full_disk_fails_in_one_line(small, tmp_path, monkeypatch):
    def full(*args, **options):
        raise Exception(f"Error while serializing: I/O error: No space left on device (os error {errno.ENOSPC})")

    edit = tr.edit(small, TOWER, layer=1, strength=2, tokens=100, check=False)
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", full)
    with pytest.raises(tr.TraceError, match=r"Can't write .*No space left"):
        edit.export(small, tmp_path / "out")
    assert not list(tmp_path.iterdir())
