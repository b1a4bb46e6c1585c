"""Which field of a row is which, in the layouts that facts and edit requests are published in."""

from __future__ import annotations

import ast
import functools
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from trace_remote.errors import TraceError
from trace_remote.facts.fact import MAX_CHARACTERS, SLOT, Fact
from trace_remote.facts.request import EditRequest

FIELDS = {
    "prompt": ("prompt", "src", "template"),
    "subject": ("subject",),
    "object": ("object", "attribute", "target_true", "ground_truth", "answers", "old"),
    "relation": ("relation_id", "relation"),
    "new": ("new", "target_new", "new_object", "alt", "target_false"),
    "paraphrases": ("paraphrases", "paraphrase", "paraphrase_prompts", "rephrase_prompt", "rephrase"),
    "neighbours": ("neighbours", "neighbors", "neighborhood_prompts", "locality_prompt", "loc", "locality"),
    "neighbour_answers": ("neighbour_answers", "neighbor_answers", "locality_ground_truth", "loc_ans"),
    "generation_prompts": ("generation_prompts",),
}
"""The names under which each field is looked for, in order. A new layout is new names here."""
_WRITTEN_OUT = re.compile(r"""(?:[\[{]\s*['"].*|\[(?:\{|null|None).*|\[)[\]}]""", re.S)
_BEFORE_NEXT_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")
_INVISIBLE = {0xFEFF: None, 0x200B: None, 0xAD: None, 0xA0: " ", 0x202F: " "}


@functools.lru_cache(4096)
def plain_name(name: Any) -> str:
    """A column's name without its case, spaces and hyphens. CounterFact, when flattened, has dotted ones."""
    name = str(name).translate(_INVISIBLE).strip().lower().removeprefix("requested_rewrite.").removesuffix(".str")
    return re.sub(r"[\s_-]+", "_", name)


def field_names(columns: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """`FIELDS`, with the user's own column names in the place of the usual ones."""
    own = {field: plain_name(name) for field, name in columns.items()}
    if unknown := sorted(own.keys() - FIELDS.keys()):
        raise TraceError(f"There is no field {unknown[0]!r}: write FIELD=COLUMN, for any of {', '.join(FIELDS)}.")
    return {
        field: (own[field],) if field in own else tuple(name for name in names if name not in own.values())
        for field, names in FIELDS.items()
    }


class Cells:
    """One row, read by field."""

    def __init__(self, row: Any, names: dict[str, tuple[str, ...]]) -> None:
        self._is_table = not isinstance(row, Mapping)
        if isinstance(row, Mapping):
            row = list(row.items())
        if not isinstance(row, list) or not all(isinstance(cell, tuple) for cell in row):
            raise TraceError("It is not a record: give an object with a prompt, a subject and an object.")
        self._names = names
        self._values: dict[str, list[Any]] = {}
        for name, value in row:
            self._values.setdefault(plain_name(name), []).append(value)
        if isinstance(rewrite := _unpacked(self._value("requested_rewrite")), Mapping):
            self._values |= {plain_name(name): [value] for name, value in rewrite.items()}
        if kinds := [name for name in self._values if name.startswith("locality.")]:  # KnowEdit's, flattened
            self._values["locality"] = [{name: _unpacked(self._value(name)) for name in kinds}]

    def has(self, field: str) -> bool:
        return any(name in self._values for name in self._names[field])

    def _value(self, field: str) -> Any:
        for name in self._names.get(field, (field,)):
            value, *others = self._values.get(name, [None])
            if others:
                raise TraceError(f"It has two fields named {name}: remove one.")
            value = value.tolist() if hasattr(value, "tolist") and type(value).__name__ != "float32" else value
            if not _is_missing(value):
                return value
        return None

    def text(self, field: str) -> str:
        value = self._value(field)
        return _text(field, _unpacked(value) if field in ("object", "new") else value)

    def needed(self, field: str) -> str:
        if not (value := self.text(field)).strip():
            names = " or ".join(self._names[field]) or field
            raise TraceError(f"It has no {field}: give it in a field named {names} (or use --column {field}=NAME).")
        return value

    def items(self, field: str) -> list[Any]:
        """A field that holds several things. In a table's cell they are a written list, or one to a line."""
        value = _unpacked(self._value(field))
        if isinstance(value, Mapping):  # KnowEdit sorts them into kinds
            value = [item for kind in value.values() for item in (kind if isinstance(kind, list) else [kind])]
        elif isinstance(value, str) and self._is_table:
            # Under a singular name, such as "rephrase", a line break is part of the one prompt.
            is_plural = next(name for name in self._names[field] if name in self._values).endswith("s")
            value = value.splitlines() if is_plural else value
        return [item for item in (value if isinstance(value, list | tuple) else [value]) if not _is_missing(item)]

    def texts(self, field: str) -> list[str]:
        return [_text(field, item) for item in self.items(field) if not isinstance(item, bool)]  # a flag of that name


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, Real) and math.isnan(value)) or type(value).__name__ == "NAType"


def _unpacked(value: Any) -> Any:
    """A list or a record that has been written into a cell, as JSON, by Python or by numpy."""
    if not isinstance(value, str) or len(value) > 10 * MAX_CHARACTERS or not _WRITTEN_OUT.fullmatch(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_int=str, parse_float=str)
    try:
        # numpy writes no commas, and Python would join its items into one.
        return ast.literal_eval(_BEFORE_NEXT_ITEM.sub(lambda item: item[1] + ", " * bool(item[2]), value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise TraceError(f"The list {value[:40]!r}... can't be read: write it as JSON, or use JSON Lines.") from None


def _text(field: str, value: Any) -> str:
    while isinstance(value, list | tuple):  # of acceptable answers
        value = value[0] if value else None
    if isinstance(value, Mapping):  # CounterFact's {"str": ..., "id": ...}
        value = value.get("str", value)
    if isinstance(value, TraceError):
        raise TraceError(f"Its {field} is {value}")
    if _is_missing(value):
        return ""
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value).removesuffix(".0")
    if not isinstance(value, str):
        kind = type(value).__name__
        raise TraceError(
            f"Its {field} is a {kind}, not text: give it as text (in Excel, format the cell so, and retype)."
        )
    # None of these differences shows on the screen, and all would change the tokens.
    return unicodedata.normalize("NFC", value).translate(_INVISIBLE).replace("\r\n", "\n")


def _shared(cells: Cells, source: str) -> dict[str, Any]:
    prompt, subject = cells.needed("prompt"), cells.needed("subject")
    # Where a whole prompt comes with its template, that says which mention is the subject.
    before, slot, _ = cells.text("template").partition(SLOT)
    return {
        "prompt": prompt,
        "subject": subject,
        "relation": cells.text("relation").strip(),
        "source": source,
        "subject_at": len(before) if slot and prompt.startswith(before + subject) else -1,
        "paraphrases": cells.texts("paraphrases"),
    }


def fact_of(cells: Cells, source: str) -> Fact:
    return Fact(**_shared(cells, source), object=cells.needed("object"))


def request_of(cells: Cells, source: str) -> EditRequest:
    shared, old, answers = _shared(cells, source), cells.text("object"), cells.texts("neighbour_answers")
    listed = cells.items("neighbours")
    if len(answers) not in (0, 1, len(listed)):
        raise TraceError(f"It has {len(listed)} neighbours and {len(answers)} answers for them: give one for each.")
    neighbours = []
    for index, item in enumerate(listed):
        if isinstance(item, Mapping):
            own = Cells(item, FIELDS)
            neighbours.append((own.needed("prompt"), own.needed("object")))
        else:
            neighbours.append((_text("neighbours", item), answers[index % len(answers)] if answers else old))
    generation_prompts = cells.texts("generation_prompts")
    return EditRequest(
        **shared, object=cells.needed("new"), old=old, neighbours=neighbours, generation_prompts=generation_prompts
    )
