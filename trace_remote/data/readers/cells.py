"""The part of a row that holds a fact, read by field."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trace_remote.data.readers.fields import FIELDS, MULTI_HOP, OTHER_NAMES, REWRITE, SCORED_ELSEWHERE, Naming, label
from trace_remote.data.readers.records import (
    ABSENT,
    FieldPath,
    Record,
    follow,
    is_blank,
    is_missing,
    opened,
    plain_value,
    record_of,
)
from trace_remote.errors import TraceError

MAX_DEPTH = 4
_USUAL = Naming()
_FIELD_NAMES = {name for names in (*FIELDS.values(), *OTHER_NAMES.values()) for name in names}


class SeveralParts(TraceError):
    """The user must choose. Skipping the row would not help."""


@dataclass(frozen=True)
class Level:
    """A record on the way from a row down to the part that is read."""

    path: FieldPath
    record: Record
    is_another_fact: bool = False
    """It has a prompt of its own, so that of its fields only the subject holds for the part."""


class Cells:
    """One fact's fields. Those that its part of the row lacks are looked for in the records around it."""

    def __init__(self, levels: list[Level], naming: Naming, is_table: bool) -> None:
        self.levels, self.naming, self.is_table = levels, naming, is_table
        self.read: set[str] = set()
        """The names of the fields that have been asked for."""

    def at(self, path: FieldPath) -> Any:
        """What a path leads to, from the top of the row or from the part."""
        for level in self.levels:
            inner = path[len(level.path) :] if path[: len(level.path)] == level.path else path
            if inner and (value := follow(level.record, inner)) is not ABSENT:
                self.read.add(inner[0])
                return plain_value(value)
        return ABSENT

    def candidates(self, field: str) -> Iterator[tuple[str, Any]]:
        """The name and value of each column that may hold the field."""
        if path := self.naming.columns.get(field):
            yield ".".join(path), self.at(path)
            return
        for level in self.levels:
            if level.is_another_fact and field != "subject":
                continue
            names = self.naming.names_in(level.record, field)
            for name in names:
                self.read.add(name)
                yield name, plain_value(level.record[name])
            if not all(is_missing(level.record[name]) for name in names):
                return

    def find(self, field: str) -> tuple[str, Any]:
        """The name and value of the first column that holds the field."""
        return next(((name, value) for name, value in self.candidates(field) if not is_missing(value)), ("", None))

    def unread(self) -> list[str]:
        """The filled fields that nothing has asked for."""
        fields = ((name, value) for level in self.levels for name, value in level.record.items())
        return [name for name, value in fields if name not in self.read and not is_blank(value)]

    def lacks(self, field: str) -> TraceError:
        if empty := [name for name, value in self.candidates(field) if value is not ABSENT]:
            return TraceError(f"It has no {label(field)}: fill in its field {empty[0]!r}.")
        return TraceError(f"It has no {label(field)} among its fields ({self.summary()}): {self.naming.advice(field)}.")

    def summary(self) -> str:
        names = [".".join((*level.path, name)) for level in self.levels for name in level.record]
        return ", ".join(names[:20]) + ", ..." * (len(names) > 20)


def parts_of(row: Any, naming: Naming, under: FieldPath) -> list[Cells]:
    """Each fact of a row. Most rows have one; a case of MQuAKE has several."""
    is_table = isinstance(row, list) and all(isinstance(cell, tuple) for cell in row)
    records = row if isinstance(row, list) and not is_table else [row]
    if not is_table and not all(isinstance(record, Mapping) for record in records):
        raise TraceError("It is not a record: give an object with a prompt, a subject and an object.")
    return [
        Cells(levels, naming, is_table)
        for record in records
        for levels in _descend([Level((), record_of(record))], naming, under)
    ]


def _descend(levels: list[Level], naming: Naming, under: FieldPath = ()) -> Iterator[list[Level]]:
    outer = levels[0]
    path = under or (_path_to_part(outer, naming) if len(levels) <= MAX_DEPTH else ())
    if not path:
        yield levels
        return
    parts = _records(follow(outer.record, path))
    if not parts:
        choices = ", ".join(".".join(holder) for holder in _holders(outer.record, _USUAL)) or ", ".join(outer.record)
        raise TraceError(f"It has no record under {'.'.join(path)!r}: choose from {choices} with --under (under=).")
    if path[0] == REWRITE:
        if len(parts) > 1 and any(not is_blank(outer.record[name]) for name in _names(outer.record, "paraphrases")):
            raise TraceError(f"It has {len(parts)} rewrites and one list of paraphrases: move each into its rewrite.")
        about_the_chain = {name: outer.record[name] for name in MULTI_HOP if name in outer.record}
        shared = {name: value for name, value in outer.record.items() if name not in about_the_chain}
        around = [Level(outer.path, shared), Level(outer.path, about_the_chain, True)]
    else:
        around = [Level(outer.path, outer.record, REWRITE in outer.record or _has_text(outer.record, "prompt"))]
    for part in parts:
        yield from _descend([Level(outer.path + path, part), *around, *levels[1:]], naming)


def _path_to_part(level: Level, naming: Naming) -> FieldPath:
    """Where in the record its fact is, or () if it is the record itself."""
    record = level.record
    # What stands beside a prompt that the user names belongs to that prompt.
    prompt = naming.columns.get("prompt", ())
    if prompt[: len(level.path)] == level.path:
        prompt = prompt[len(level.path) :]
    for end in range(len(prompt) - 1, 0, -1):
        parents = _records(follow(record, prompt[:end]))
        if parents and any(_names(parents[0], field) for field in ("subject", "object", "new")):
            return prompt[:end]
    if REWRITE in record and _records(record[REWRITE]):
        picked = {path[:2] for path in naming.columns.values() if path[0] == REWRITE and "".join(path[1:2]).isdecimal()}
        return picked.pop() if len(picked) == 1 else (REWRITE,)
    parent = naming.columns.get("subject", ())[:-1]
    if parent and "prompt" not in naming.columns and not _has_text(record, "prompt"):
        return parent if _records(follow(record, parent)) else ()
    if any(naming.names_in(record, field) for field in ("prompt", "object", "new")):
        return ()
    holders = _holders(record, naming)
    if len(holders) > 1:
        names = [".".join(level.path + path) for path in holders]
        raise SeveralParts(
            f"It has the parts {', '.join(names[:60])}: choose one, as in --under {names[0]} (under={names[0]!r})."
        )
    return holders[0] if holders else ()


def _holders(record: Record, naming: Naming, depth: int = 1) -> list[FieldPath]:
    """The paths to the records within this one that look like facts."""
    found: list[FieldPath] = []
    for name, value in record.items():
        if name in _FIELD_NAMES or SCORED_ELSEWHERE.search(name):
            continue
        with suppress(TraceError):  # a cell that only looks like a record
            for inner in _records(value)[:1]:
                if REWRITE in inner or naming.names_in(inner, "prompt") or naming.names_in(inner, "subject"):
                    found.append((name,))
                elif depth < MAX_DEPTH:
                    found += [(name, *path) for path in _holders(inner, naming, depth + 1)]
    return found


def _records(value: Any) -> list[Record]:
    value = opened(value)
    items = map(opened, value) if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict) and not is_blank(item)]


def _names(record: Record, field: str) -> list[str]:
    return _USUAL.names_in(record, field)


def _has_text(record: Record, field: str) -> bool:
    return any(isinstance(record[name], str) and record[name].strip() for name in _names(record, field))
