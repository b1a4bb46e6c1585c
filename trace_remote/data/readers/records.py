"""A row as a tree of fields, whether it came nested, flattened into dotted columns, or written into cells."""

from __future__ import annotations

import ast
import functools
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from trace_remote.data.fact import MAX_CHARACTERS
from trace_remote.errors import TraceError

type Record = dict[str, Any]
type FieldPath = tuple[str, ...]
ABSENT = object()
"""What a path leads to if the record has no such field, as opposed to an empty one."""

INVISIBLE = {0xFEFF: None, 0x200B: None, 0xAD: None, 0xA0: " ", 0x202F: " "}
_WRITTEN_OUT = re.compile(r"""(?:[\[{](?:[\s\[(]|array\(|list\()*['"].*|\[\s*(?:\{|null|None).*|\[)[\]}]""", re.S)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BEFORE_NEXT_ITEM = re.compile(rf"""({_QUOTED}|[\]}})])(\s+(?=['"{{\[(]))?""")
_NUMPY_WRAPPER = re.compile(rf"({_QUOTED})|\b(?:array|list)(?=\()|,\s*dtype=[\w<']+")
_LINE_BREAK_TAG = re.compile(r"(?<=\S)\s*<br ?/?>\s*(?=\S)")


class Repeated:
    """The value of a name that a row has twice. It is an error only if that field is read."""

    def __init__(self, name: str) -> None:
        self.name = name


@functools.lru_cache(4096)
def plain_name(name: Any) -> str:
    """A column's name without its case, spaces and hyphens, and with `a[0]` written `a.0`."""
    name = re.sub(r"\[(\d+)\]", r".\1", str(name).translate(INVISIBLE).strip().lower())
    return re.sub(r"[\s_-]+", "_", name)


def path_of(name: str) -> FieldPath:
    return tuple(plain_name(name).split("."))


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if value is None or value is ABSENT:
        return True
    return (isinstance(value, Real) and math.isnan(value)) or type(value).__name__ == "NAType"


def record_of(row: Any) -> Record:
    """A dict or (name, value) pairs, under plain names, with the columns `a.b` and `a.c` gathered under `a`."""
    record: Record = {}
    for name, value in row.items() if isinstance(row, Mapping) else row:
        name = plain_name(name)
        record[name] = Repeated(name) if name in record else value
    groups: dict[str, Record] = {}
    for name in record:
        head, _, rest = name.partition(".")
        # Beside a filled `a`, `a.1` is a column of its own.
        if rest and is_missing(record.get(head)):
            groups.setdefault(head, {})[rest] = record[name]
    return {name: value for name, value in record.items() if name.partition(".")[0] not in groups} | groups


def plain_value(value: Any) -> Any:
    """Without numpy's types. A float32 keeps its own, or it would print with digits that nobody wrote."""
    if isinstance(value, Repeated):
        raise TraceError(f"It has two fields named {value.name}: remove one.")
    return value.tolist() if hasattr(value, "tolist") and type(value).__name__ != "float32" else value


def opened(value: Any) -> Any:
    """A value as a list or a Record, if it is one in any form."""
    if isinstance(value, str) and not value.startswith(("[", "{")):
        return value
    value = _unpacked(plain_value(value))
    if isinstance(value, Mapping):
        record = record_of(value)
        is_flattened_list = record and list(record) == list(map(str, range(len(record))))
        return list(record.values()) if is_flattened_list else record
    return list(value) if isinstance(value, tuple) else value


def is_blank(value: Any) -> bool:
    """Whether nothing is in it at any depth, as in the columns that a table fills in for other rows' fields."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value))
    return is_missing(value)


def split_at_tags(text: str) -> list[str]:
    """The items of a list that is written "Oslo <br> Lima"."""
    return _LINE_BREAK_TAG.split(text) if len(text) <= MAX_CHARACTERS and "<br" in text else [text]


def follow(value: Any, path: FieldPath) -> Any:
    """What is at the end of the path. A number picks from a list; a name is followed in each of its items."""
    if not path:
        return value
    value, step = opened(value), path[0]
    if isinstance(value, dict):
        if (whole := ".".join(path)) in value:
            return value[whole]
        return follow(value[step], path[1:]) if step in value else ABSENT
    if is_missing(value):
        return value
    if step.isdecimal():
        items = value if isinstance(value, list) else split_at_tags(value) if isinstance(value, str) else [value]
        return follow(items[int(step)], path[1:]) if int(step) < len(items) else ABSENT
    if isinstance(value, list):
        found = [follow(item, path) for item in value]
        return ABSENT if found and all(item is ABSENT for item in found) else found
    return value if path == ("str",) else ABSENT  # a table may hold CounterFact's target_new.str as target_new


def _unpacked(value: Any) -> Any:
    """A list or a record that has been written into a cell, as JSON, by Python or by numpy."""
    if not isinstance(value, str) or len(value) > 10 * MAX_CHARACTERS:
        return value
    if not _WRITTEN_OUT.fullmatch(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_int=str, parse_float=str)
    try:
        bare = _NUMPY_WRAPPER.sub(lambda found: found[1] or "", value)
        # numpy writes no commas, and Python would join its items into one.
        return ast.literal_eval(_BEFORE_NEXT_ITEM.sub(lambda item: item[1] + ", " * bool(item[2]), bare))
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        raise TraceError(f"The list {value[:40]!r}... can't be read: write it as JSON, or use JSON Lines.") from None
