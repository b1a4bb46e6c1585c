"""`read_facts`: which field of a row is which, in the layouts that facts are published in."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_remote.errors import TraceError
from trace_remote.facts import bundled
from trace_remote.facts.fact import SLOT, Fact
from trace_remote.facts.tables import Row, numbered, read_rows

PUBLISHED = "https://rome.baulab.info/data/dsets"
FIELDS = {
    "prompt": ("prompt", "src", "template"),
    "subject": ("subject",),
    "object": ("object", "attribute", "target_true", "ground_truth", "answers"),
    "relation": ("relation_id", "relation"),
}
"""The names under which each field is looked for, in order."""


def read_facts(source: str | os.PathLike) -> list[Fact]:
    """The facts in a JSON, JSON Lines, CSV or TSV file, or the bundled ones for "builtin".

    >>> len(read_facts("builtin"))
    300
    """
    if source in ("known_1000", "counterfact"):
        raise TraceError(f"Download {PUBLISHED}/{source}.json, and give the path of that file.")
    is_builtin = source == bundled.BUILTIN
    path = bundled.FACTS if is_builtin else Path(source).expanduser()
    rows = read_rows(path, _is_header)
    facts = []
    for place, row in _unwrap(rows) if isinstance(rows, dict) else rows:
        try:
            facts.append(_fact(row, bundled.BUILTIN if is_builtin else path.name))
        except TraceError as error:
            raise TraceError(f"{path}, {place}: {error}") from None
    if not facts:
        raise TraceError(f"{path} holds no facts: add rows with a prompt, a subject and an object.")
    return facts


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _is_header(cells: list[str]) -> bool:
    keys = {_key(cell) for cell in cells}
    return all(keys.intersection(FIELDS[field]) for field in ("prompt", "subject", "object"))


def _unwrap(content: dict[str, Any]) -> Iterator[Row]:
    """The rows of a file that is one JSON object: a single fact, or a relation with its templates and samples."""
    if not (isinstance(content.get("samples"), list) and content.get("prompt_templates")):
        return numbered([content])
    shared = {"prompt": content["prompt_templates"][0], "relation": content.get("name")}

    def unescaped(text: Any) -> Any:
        # That collection escapes its accents twice.
        return (
            re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text) if isinstance(text, str) else text
        )

    return numbered(
        shared | {name: unescaped(value) for name, value in sample.items()} if isinstance(sample, dict) else sample
        for sample in content["samples"]
    )


def _fact(row: Any, source: str) -> Fact:
    if isinstance(row, dict):
        rewrite = row.get("requested_rewrite")
        row = list((rewrite if isinstance(rewrite, dict) else row).items())
    if not isinstance(row, list) or not all(isinstance(cell, tuple) for cell in row):
        raise TraceError("It is not a record: give an object with a prompt, a subject and an object.")
    prompt, subject, object_, relation = (_field(row, names) for names in FIELDS.values())
    for field, value in (("prompt", prompt), ("subject", subject), ("object", object_)):
        if not value:
            raise TraceError(f"It has no {field}: give it in a field named {' or '.join(FIELDS[field])}.")
    # Where a whole prompt comes with its template, that says which mention is the subject.
    before, slot, _ = _field(row, ("template",)).partition(SLOT)
    at = len(before) if slot and prompt.startswith(before + subject) else -1
    return Fact(prompt, subject, object_, relation.strip(), source, at)


def _field(cells: list[tuple[str, Any]], names: tuple[str, ...]) -> str:
    for name in names:
        values = [value for key, value in cells if _key(key) == name]
        if len(values) > 1:
            raise TraceError(f"It has two fields named {name}: remove one.")
        value = values[0] if values else None
        if isinstance(value, list):  # of acceptable answers
            value = value[0] if value else None
        if isinstance(value, dict):  # CounterFact's {"str": ..., "id": ...}
            value = value.get("str", value)
        if value is not None and not isinstance(value, str):
            raise TraceError(f"Its {name} is {value!r:.60}: give it as text.")
        if value:
            # Neither shows on the screen, and both would change the tokens.
            return unicodedata.normalize("NFC", value).replace("\xa0", " ")
    return ""
