"""The command and the recipes, as a user runs them."""

import csv
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.cli.arguments import build_parser

ROOT = Path(__file__).parents[1]
RECIPES = ROOT / "recipes"
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.fixture
def facts_file(tiny_facts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Path("facts.csv").open("w", newline="") as file:
        rows = [(fact.prompt, fact.subject, fact.object) for fact in tiny_facts[:5]]
        csv.writer(file).writerows([("prompt", "subject", "object"), ("<script>{} [red]is", "Peru", "$x_$"), *rows])
    return "facts.csv"


def run(*args):
    return main([str(arg) for arg in args])


def test_a_study_of_bundled_facts_ends_in_a_report(tmp_path, capsys):
    assert run("study", "distilbert/distilgpt2", "-n", 2, "--samples", 2, "--store", tmp_path) == 0
    assert str(tmp_path / "report" / "index.html") in capsys.readouterr().out
    page = (tmp_path / "report" / "index.html").read_text()
    assert "not comparable" in page
    assert page.count("data:image/png") == 8
    for kind in ("restoration", "severing", "gini", "objects-rate", "drop-rate"):
        starts = sorted(path.read_bytes()[:4] for path in tmp_path.glob(f"report/{kind}*"))
        assert starts == [b"%PDF", b"\x89PNG"]


@pytest.mark.quick  # so that the quick tier has one study from the command to the report
def test_without_a_corpus_the_report_says_how_to_add_the_objects_rate(tiny_folder, tiny_facts, facts_file):
    assert run("study", tiny_folder, "--facts", facts_file, "-n", 3) == 0
    page = Path("store/report/index.html").read_text()
    assert "report --corpus FILE" in page
    assert "&lt;script&gt;Peru" in page
    assert "<script>Peru" not in page
    Path("corpus.jsonl").write_text(f'{{"title": "{tiny_facts[0].subject}", "text": "A capital city."}}')
    assert run("report", "--corpus", "corpus.jsonl", "--out", "again") == 0
    assert "<td>1</td><td>2</td>" in Path("again/index.html").read_text()
    assert len(list(Path("again").glob("objects-rate*"))) == 2


def test_single_experiments_list_and_choosing_a_run(tiny_folder, facts_file, capsys):
    for command in (
        ["restore", "--window", 1],
        ["restore", "--direct", "--window", 10],
        ["sever", "--layers", 2],
        ["knockout", "--span", 2],
    ):
        assert run(command[0], tiny_folder, *command[1:], "--facts", facts_file, "-n", 2) == 0
    assert "p_held" in tr.open_store(window=10)["restoration"]
    assert tr.open_store()["knockout"].span == 2
    capsys.readouterr()
    assert run("list") == 0
    listing = capsys.readouterr().out
    assert "window=1, direct=False" in listing
    assert "window=10, direct=True" in listing
    assert run("report") == 1
    assert "--where" in capsys.readouterr().err
    assert run("report", "--where", "window=1") == 0


def test_one_failing_model_does_not_cost_the_others(tiny_folder, facts_file, capsys):
    assert run("sever", "./nowhere", tiny_folder, "--facts", facts_file, "-n", 1) == 1
    assert "error: Can't load ./nowhere" in capsys.readouterr().err
    assert tr.open_store()["severing"].sizes["model"] == 1


def test_trace_takes_the_models_own_answer(capsys):
    assert (
        run("trace", "openai-community/gpt2", "The capital of {} is", "--subject", "Roman Republic", "--samples", 2)
        == 0
    )
    drawn = capsys.readouterr().out
    assert "The capital of Roman Republic is → Rome" in drawn
    assert "p(object): 0.168 clean" in drawn
    assert drawn.count(" Republic*") >= 3
    assert "█" in drawn


def test_check_prints_layout_path_and_cost(tiny_folder, capsys):
    assert run("check", tiny_folder) == 0
    shown = capsys.readouterr().out
    assert all(
        words in shown for words in ("model.layers.*.self_attn.o_proj", "packed", "GB of weights", "100 ten-token")
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["study", "gpt2", "--facts", "missing.csv"], "Can't read missing.csv"),
        (["study", "gpt2", "--corpus", "missing.jsonl"], "Can't read missing.jsonl"),
        (["study", "gpt2", "--samples", "0"], "noise samples"),
        (["study", "gpt2", "--shard", "3/2"], "I/N"),
        (["trace", "gpt2", "Rome is in", "--subject", "Paris"], "not a whole word"),
        (["report"], "no results"),
        (["check"], "name a model"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(args, cause, facts_file, capsys, monkeypatch):
    monkeypatch.setattr("trace_remote.api.loading.load", None)
    assert run(*args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.quick
@pytest.mark.parametrize("option", [["-n", "many"], ["--threshold", "7"], ["--dtype", "int4"]])
def test_a_bad_option_gets_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("study", "gpt2", *option)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_two_processes_share_a_study_and_equal_one(tiny_folder, facts_file):
    study = ["-m", "trace_remote", "study", str(tiny_folder), "--facts", facts_file, "-n", "5", "--store"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    log = subprocess.run([*torchrun, *study, "torchrun"], capture_output=True, text=True, check=True).stderr
    assert "restoration: 3 facts" in log
    assert "restoration: 2 facts" in log
    assert run(*study[2:], "slurm", "--shard", "1/2") == 0
    assert not Path("slurm/report").exists()
    assert run(*study[2:], "slurm", "--shard", "2/2") == 0
    assert run(*study[2:], "alone") == 0
    for store in ("torchrun", "slurm"):
        assert Path(store, "report/index.html").exists()
        for name, expected in tr.open_store("alone").items():
            found = tr.open_store(store)[name]
            if name == "knockout":  # deep in the list, rounding can swap neighbours
                found, expected = found.isel(rank=slice(10)), expected.isel(rank=slice(10))
            xr.testing.assert_allclose(found.compute(), expected.compute(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("recipe", "words"), [("circuit", "feed the values"), ("fact_sites", "strongest neurons")])
def test_pair_recipes(recipe, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [recipe, "distilbert/distilgpt2", "2"])
    runpy.run_path(RECIPES / f"{recipe}.py", run_name="__main__")
    assert words in capsys.readouterr().out


def test_recipes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = "distilbert/distilgpt2"
    expected = {"restoration": "peak_layer", "severing": "drop_rate", "knockout": "objects_rate", "queries": "mlp"}
    for recipe, words in expected.items():
        monkeypatch.setattr(sys, "argv", [recipe, model, "2"])
        runpy.run_path(RECIPES / f"{recipe}.py", run_name="__main__")
        assert words in capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["paper", os.devnull, model, "-n", "2"])
    with pytest.raises(SystemExit, match="1 of 2 models failed"):
        runpy.run_path(RECIPES / "paper.py", run_name="__main__")
    assert "drop_rate" in capsys.readouterr().out
    assert Path("store/report/index.html").exists()


@pytest.mark.slow
def test_editing_recipes(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trace_remote.editing.tuning.read_edits", lambda name: tr.read_edits(name)[:1])
    for recipe, words in {"editors": "+ ft-l", "edit_layers": "AIE"}.items():
        more = ["builtin", "--steps", "1", "--no-generate"] * (recipe == "editors")
        monkeypatch.setattr(sys, "argv", [recipe, str(tiny_folder), "2", *more])
        runpy.run_path(RECIPES / f"{recipe}.py", run_name="__main__")
        assert words in capsys.readouterr().out
    assert len(list(Path("store").glob("edit*.png"))) == 2


@pytest.mark.quick
@pytest.mark.parametrize("args", [["check"], ["study", "openai-community/gpt2"]])
def test_a_server_that_is_down_gets_one_line(args, capsys):
    assert run(*args, "--remote") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "http://127.0.0.1:9 is down" in line


@pytest.mark.slow
def test_the_manuals_python_examples_run(tmp_path, monkeypatch, subtests):
    """A page's examples share their names. All pages share a folder, since some read the store that usage.md fills."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in dict.fromkeys(["usage.md", "results.md", "editing.md", "closer.md", "comparing.md", *PAGES]):
        names[page] = {"__name__": "__main__"}
        with subtests.test(page):
            for example in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.S | re.M):
                exec(compile(example, f"an example in {page}", "exec"), names[page])
    capitals = sum(fact.relation == "capital" for fact in names["usage.md"]["facts"])
    assert names["results.md"]["capitals"].sizes["prompt"] == capitals
    assert list(names["editing.md"]["results"].greedy.values[:, 0] == "Rome") == [False, True]
    assert names["experiments.md"]["patched"].sizes["branch"] == 4
    assert names["comparing.md"]["effects"].n_facts == 5
    assert names["models.md"]["steered"].p_clean.item() != names["models.md"]["plain"].p_clean.item()
    assert Path("aie.pdf").exists()
    assert Path("store/report/index.html").exists()


def test_an_experiment_written_with_plan_and_label_still_runs(tiny, tiny_facts, tmp_path):
    """This is the example in the manual of release 0.3.0."""
    from trace_remote.experiments.experiment import scoring_case

    class Skipping(tr.Experiment):
        name = "skipping"
        dims = {"p_skipped": ("layer",)}

        def settings(self):
            return {}

        def plan(self, model, fact, encoding, prepared):
            def without(layer):
                return tuple((module, encoding.last, layer, layer + 1, "zero") for module in ("attn", "mlp"))

            return scoring_case(encoding, [("clean", without(layer)) for layer in range(model.layers)])

        def label(self, model, encoding, answer):
            return {"p_skipped": answer["p"].numpy()}

    tr.run(tiny, Skipping(), tiny_facts[:2], store=tmp_path)
    skipped = tr.open_store(tmp_path)["skipping"].p_skipped
    assert skipped.sizes == {"model": 1, "prompt": 2, "layer": tiny.layers}
    assert ((skipped > 0) & (skipped < 1)).all()


def test_the_manuals_commands_parse():
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    commands = re.findall(r"^trace-remote (.*)", text, re.M)
    assert len(commands) > 15
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).command == command.split()[0]


def test_every_option_has_a_help_text():
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    assert len(commands) > 10
    assert not [
        (name, option.dest) for name, parser in commands.items() for option in parser._actions if not option.help
    ]


def libraries_loaded(*args):
    """Of the slow ones, by a command in a process of its own."""
    code = "import sys, trace_remote.cli as c; assert not c.main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, check=True)
    return {"torch", "nnsight", "xarray", "pandas"} & set(done.stderr.split())


def test_a_finished_study_and_a_listing_load_no_more_than_they_need(tiny_folder, facts_file):
    study = ("study", tiny_folder, "--facts", facts_file, "-n", 2, "--corpus", "builtin", "-k", 3)
    assert run(*study) == 0
    first = Path("store/report/index.html").read_text()
    assert "objects-rate" in first
    Path("store/report/index.html").unlink()
    assert libraries_loaded(*study) == {"xarray", "pandas"}
    assert Path("store/report/index.html").read_text() == first
    assert libraries_loaded("list") == set()
