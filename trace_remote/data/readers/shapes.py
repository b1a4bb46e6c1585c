"""The rows of one JSON object: a relation, a table by columns, records under a key or by id, or a single fact."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trace_remote.data.readers.fields import REWRITE, Naming
from trace_remote.data.readers.records import FieldPath, plain_name, record_of
from trace_remote.data.readers.rows import Row, numbered
from trace_remote.errors import TraceError


def rows_of(content: Mapping[str, Any], naming: Naming, under: FieldPath) -> tuple[Iterator[Row], FieldPath]:
    """The rows, and what is left of `under` for each of them."""
    if isinstance(content.get("samples"), list) and content.get("prompt_templates"):
        return _relation(content), under
    if content.keys() - {"index"} == {"columns", "data"}:  # pandas' orient="split"
        return numbered(dict(zip(content["columns"], row, strict=False)) for row in content["data"]), under
    record = record_of(content)
    subjects = [record[name] for name in naming.names_in(record, "subject")]
    if _is_by_columns(content, subjects):
        return _by_columns(content), under
    is_fact = REWRITE in record or any(not _holds_records(subject) for subject in subjects)
    parts = {plain_name(name): part for name, part in content.items()}
    if under and not is_fact and isinstance(part := parts.get(under[0]), list | Mapping):
        return (numbered(part), under[1:]) if isinstance(part, list) else rows_of(part, naming, under[1:])
    if not is_fact:
        lists = [name for name, value in content.items() if _holds_records(value)]
        if len(lists) == 1:
            return numbered(content[lists[0]]), under
        if lists:
            advice = f"choose one, as in --under {lists[0]} (under={lists[0]!r})"
            return iter([("its top level", TraceError(f"It has the lists {', '.join(lists)}: {advice}."))]), under
        if content and all(isinstance(value, Mapping) for value in content.values()):
            return ((f"record {key}", value) for key, value in content.items()), under
    return numbered([content]), under


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _is_by_columns(content: Mapping[str, Any], subjects: list[Any]) -> bool:
    columns = list(content.values())
    if columns and all(
        isinstance(column, Mapping) and column and all(map(str.isdecimal, map(str, column))) for column in columns
    ):
        return True
    if REWRITE in content:
        return all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    return any(
        (isinstance(subject, list) and not _holds_records(subject))
        or (isinstance(subject, Mapping) and "str" not in subject)
        for subject in subjects
    )


def _by_columns(content: Mapping[str, Any]) -> Iterator[Row]:
    def is_nested(column: Any) -> bool:  # EasyEdit's locality, beside its lists of prompts and subjects
        return isinstance(column, Mapping) and bool(lengths)

    def cell(column: Any, number: int) -> Any:
        if isinstance(column, Mapping):
            return {name: cell(inner, number) for name, inner in column.items()}
        if isinstance(column, list) and len(column) not in lengths:
            return TraceError(f"a list of {len(column)}, beside lists of {max(lengths)}: give one item for each row.")
        return column[number - 1] if isinstance(column, list) and number <= len(column) else None

    lengths = {len(column) for column in content.values() if isinstance(column, list)}
    table = {}
    for name, column in content.items():
        if is_nested(column):
            table[name] = {number: cell(column, number) for number in range(1, max(lengths) + 1)}
        elif isinstance(column, list | Mapping):
            table[name] = dict(enumerate(column, 1) if isinstance(column, list) else column)
    keys = dict.fromkeys(key for column in table.values() for key in column)
    return ((f"record {key}", {name: column.get(key) for name, column in table.items()}) for key in keys)


def _relation(content: Mapping[str, Any]) -> Iterator[Row]:
    """The layout of Hernandez et al.: a relation's templates, and its samples."""
    templates = content["prompt_templates"]
    first, *others = templates if isinstance(templates, list) else [templates]
    shared = {"prompt": first, "paraphrases": others, "relation": content.get("name")}

    def unescaped(text: Any) -> Any:
        # That collection escapes its accents twice.
        return (
            re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text) if isinstance(text, str) else text
        )

    return numbered(
        shared | {name: unescaped(value) for name, value in sample.items()} if isinstance(sample, dict) else sample
        for sample in content["samples"]
    )
