"""The commands that a report prints make the same runs again, or the report says what they can't."""

import shlex
from pathlib import Path

import pytest

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.report.page import Page
from trace_remote.report.repeat import repeat_section
from trace_remote.report.runs import runs_in


def repeated(results):
    return repeat_section(runs_in(dict(results)), [])


def runs(store):
    store = tr.open_store(store)
    return {(run.experiment, run.id): run.fact_ids() for run in store.runs}


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        ["study one two -n 2 --robust --samples 1 --window 2 --positions subject_last --shared-noise"],
        ["study one --paper --samples 1 -n 1 --noise 0.5 --keep-unknown --lead-in --dtype bfloat16"],
        [
            "restore one -n 2 --direct --seed 3 --samples 2 --score log_probability",
            "sever one -n 2 --layers 1 2 --direction noise --samples 1",
            "knockout one -n 2 --span 2 --readout last",
            "heads one -n 2 --positions last --samples 1",
            "edges one -n 2 --window 3",
            "lens one -n 2 --top 3",
        ],
    ],
)
def test_the_commands_make_the_same_runs(commands, tiny_folder, tiny_facts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tr.report, "write", lambda results, folder, **options: Page(folder))
    for name in ("one", "two"):
        Path(name).symlink_to(tiny_folder)
    rows = [f"{fact.prompt}\t{fact.subject}\t{fact.object}" for fact in tiny_facts[:4]]
    Path("it's; $mine.tsv").write_text("\n".join(["prompt\tsubject\tobject", *rows]))
    for command in commands:
        assert main([*command.split(), "--facts", "it's; $mine.tsv", "--store", "first"]) == 0
    found = repeated(tr.open_store("first"))
    assert len(found["commands"]) == len(commands) + (len(commands) > 1)
    for command in found["commands"]:
        assert main(shlex.split(command)[1:]) == 0
    assert runs("store") == runs("first")
    assert not [note for note in found["notes"] if note.startswith("No ") or "does not show" in note]


def test_what_a_command_cannot_say_is_named(tiny):
    fact = tr.Fact("{} is in", "Peru", "America")
    results = {
        "knockout": tr.knockout(tiny, fact, top=7),
        "severing": tr.sever(tiny, fact, noise=tr.Noise(samples=1, subjects=["Ann"])),
        "mine": tr.lens(tiny, fact),
    }
    found = repeated(results)
    assert f"--noise {results['severing'].noise_std}" in found["commands"][0]
    for words in ("“Top tokens kept”", "No command runs “mine”", "given in Python", "checkpoint's folder", "not show"):
        assert words in " ".join(found["notes"])


def test_models_are_pinned_to_their_commits(tiny):
    lens = tr.lens(tiny, tr.Fact("{} is in", "Peru", "America", source="builtin"))
    lens = lens.assign_coords(metadata=("model", [lens.metadata.item().replace('"revision": ""', '"revision": "abc"')]))
    assert repeated({"lens": lens})["commands"][0].endswith("--revision abc")
    several = lens.isel(model=[0, 0]).assign_coords(model=["org/a", "org/b@step1"])
    assert repeated({"lens": several})["commands"][0].startswith("trace-remote lens org/a@abc org/b@step1 --facts")


def test_groups_of_facts_are_repeated_on_their_model(tiny):
    facts = [tr.Fact(f"{{}} {verb}", name, "in", verb, source="builtin") for verb in ("is", "was") for name in "AB"]
    grouped = tr.analysis.grouped({"lens": tr.lens(tiny, facts)}, "relation", fewest=2)
    lens, report = repeated(grouped)["commands"]
    assert lens.startswith("trace-remote lens tiny --facts builtin -n 4") and "report --by relation" in report
    assert (
        "--by COLUMN"
        in repeated(tr.analysis.grouped({"lens": tr.lens(tiny, facts)}, lambda fact: fact.prompt[-2:], fewest=2))[
            "commands"
        ][1]
    )
