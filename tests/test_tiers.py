"""The rule that keeps `make test` quick."""

import pytest
import tiers

TESTS = """
import subprocess
from helpers import big_model

def launch():
    subprocess.run(["true"])

def test_tiny(tiny): ...
def test_by_fixture(trained): ...
def test_by_helper(): launch()
def test_by_imported_helper(): big_model()
def test_by_command(): main(["report"])
def test_by_function(): tr.report.write(results)
"""
HELPERS = """
NAME = "openai-community/gpt2-medium"

def big_model():
    return load(NAME)
"""


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"test_tiny", "tiny"}, False),
        ({"test_by_fixture", "trained"}, True),
        ({"test_by_helper"}, True),
        ({"test_by_imported_helper"}, True),
        ({"test_by_command"}, True),
        ({"test_by_function"}, True),
    ],
)
def test_a_test_is_slow_through_whatever_it_names(names, expected, tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    (tmp_path / "test_it.py").write_text(TESTS)
    assert tiers.is_slow(tmp_path / "test_it.py", names) == expected
