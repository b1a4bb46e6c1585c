"""The data that ships with the package. All of it is model-written."""

from __future__ import annotations

from pathlib import Path

BUILTIN = "builtin"
_DATA = Path(__file__).parent / "files"
FACTS = _DATA / "facts.csv"
PARAGRAPHS = _DATA / "paragraphs.jsonl"
EDITS = _DATA / "edits.jsonl"


def noise_subjects() -> list[str]:
    """The names whose embeddings set the default noise. Changing this list would change every default result."""
    return (_DATA / "noise_subjects.txt").read_text(encoding="utf-8").splitlines()


def neutral_text() -> list[str]:
    """Sentences that name nobody, so that no edit has a reason to change their perplexity."""
    return (_DATA / "neutral.txt").read_text(encoding="utf-8").splitlines()
