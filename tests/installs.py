"""Install the committed package as users do, outside the checkout, and run a study in each way that they work.

    python tests/installs.py [oldest] [newest]    # needs uv; downloads about 6 GB for each

The oldest releases that the package admits get a built wheel, and the newest get a git URL. Nothing may be printed but
the package's own lines. With --tests the test suite runs there too.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "distilbert/distilgpt2"
PROGRAM = f"""
import trace_remote as tr
model = tr.load("{MODEL}")
study = tr.study(model, tr.read_facts("builtin"), 1, "own-store")
tr.report.write(study.results, "own-report")
request = tr.read_edits("builtin")[0]
edit = tr.edit(model, request, layer=1, strength=4, tokens=1000)
assert tr.analysis.edit_scores(tr.evaluate(model, request, edit=edit)).ES[1] == 100
tr.report.restoration_maps(tr.analysis.aie(study.results["restoration"]))
"""
OWN_LINE = re.compile(
    rf"(  )?{MODEL}|  \w+: \d+ facts in|Writing the report|Report: |Noise barely|"
    r"On \d+ facts?,|The first block|In layers |Out\[\d\]: <"
)


def run(folder, *command):
    """What it printed."""
    done = subprocess.run(list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout.decode()
    return done.stdout.decode()


def require_quiet(what, printed):
    foreign = [line for line in printed.splitlines() if line.strip() and not OWN_LINE.match(line)]
    assert not foreign, "\n".join([f"{what} printed:", *foreign])
    print(f"  {what}: passed", flush=True)


def install(folder, versions, python):
    run(folder, "uv", "venv", "--python", python, "env")
    add = ("uv", "pip", "install", "--python", "env")
    if versions == "oldest":
        run(folder, "git", "clone", ROOT, "clone")
        run(folder, "uv", "build", "--wheel", "--python", python, "--out-dir", "dist", "clone")
        run(folder, *add, "--resolution", "lowest-direct", "--requirements", "clone/pyproject.toml")
        run(folder, *add, *folder.glob("dist/*.whl"))
    else:
        run(folder, *add, f"git+{ROOT.as_uri()}")
    run(folder, *add, "ipython", "ipykernel", "nbclient", "pytest", "hypothesis")
    for shipped in ("trace_remote/py.typed", "trace_remote/citations.bib", "trace_remote-*/licenses/LICENSE"):
        assert any(folder.glob(f"env/lib/*/site-packages/{shipped}")), shipped
    listed = run(folder, "uv", "pip", "freeze", "--python", "env")
    print(versions, *re.findall(r"^(?:torch|transformers|nnsight|numpy|xarray)==\S+", listed, re.M), flush=True)


def use(folder):
    programs = folder / "env" / "bin"
    require_quiet("The command", run(folder, programs / "trace-remote", "study", MODEL, "-n", 2))
    assert (folder / "store" / "report" / "index.html").exists()
    (folder / "script.py").write_text(PROGRAM)
    require_quiet("A script", run(folder, programs / "python", "script.py"))
    require_quiet("IPython", run(folder, programs / "ipython", "-c", PROGRAM.replace("own-", "ipython-")))
    cell = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
    cells = [cell | {"source": PROGRAM.replace("own-", "notebook-")}]
    notebook = folder / "study.ipynb"
    notebook.write_text(json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}))
    run(folder, programs / "jupyter-execute", "--inplace", notebook)
    *printed, figure = json.loads(notebook.read_bytes())["cells"][0]["outputs"]
    assert "image/png" in figure["data"]
    require_quiet("A notebook", "\n".join("".join(output.get("text", str(output))) for output in printed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=["oldest", "newest"])
    parser.add_argument("--python", default="3.14")
    parser.add_argument("--tests", action="store_true")
    args = parser.parse_args()
    for versions in args.versions:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TRACE_REMOTE_CACHE=f"{folder}/cache", IPYTHONDIR=f"{folder}/ipython")
            install(Path(folder), versions, args.python)
            use(Path(folder))
            if args.tests:
                subprocess.run([f"{folder}/env/bin/pytest", "-q"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
