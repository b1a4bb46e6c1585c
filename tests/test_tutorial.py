"""The tutorial notebook, run from top to bottom in an empty folder."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.ipynb"


def pictures(notebook):
    """How many each cell shows."""
    return [sum("image/png" in out.get("data", {}) for out in cell.get("outputs", [])) for cell in notebook.cells]


@pytest.mark.slow
def test_the_tutorial_runs_and_draws_the_pictures_that_it_is_saved_with(tmp_path):
    notebook = nbformat.read(TUTORIAL, as_version=4)
    saved = pictures(notebook)
    assert sum(saved) > 0
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=str(tmp_path))
    assert pictures(notebook) == saved
