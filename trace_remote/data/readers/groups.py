"""`read_groups`: each fact's group, from any column of its file."""

from __future__ import annotations

from typing import Any

from trace_remote.data import bundled
from trace_remote.data.fact import Fact, as_text
from trace_remote.data.readers.building import Builder
from trace_remote.data.readers.cells import Cells
from trace_remote.data.readers.fields import Naming
from trace_remote.data.readers.reading import _open, _read
from trace_remote.data.readers.records import ABSENT, is_missing, opened, path_of, plain_value
from trace_remote.errors import TraceError


def read_groups(
    source: Any,
    column: str,
    *,
    columns: dict[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> dict[Fact, list[str]]:
    """Read facts together with the groups that a column puts them in, for `analysis.grouped`.

    Args:
        source: A file, a table or a name, as for `read_facts`.
        column: The column's name, or the path to a nested one, as in "meta.language". "relation" is the facts'
            relation, whatever the file calls it.
        columns, template, under, skip_bad, sheet: As for `read_facts`.

    Returns:
        The facts that `read_facts` gives, each with its groups. A fact has none if its cell is empty. It has several
        if its cell is a list, or if it stands in several rows.

    Examples:
        >>> rows = [{"prompt": "{} is in", "subject": "Lima", "object": "Peru", "meta": {"size": "large"}}]
        >>> list(tr.read_groups(rows, "meta.size").values())
        [['large']]
    """
    naming, path = Naming(columns, template, under), path_of(as_text("column", column))
    values: list[tuple[Fact, Any]] = []
    fields: list[str] = []

    def build(builder: Builder, cells: Cells) -> Fact:
        fact = builder.fact(cells)
        values.append((fact, fact.relation if path == ("relation",) else cells.at(path)))
        if not fields:
            fields.append(cells.summary())
        return fact

    rows = _open(source, bundled.FACTS, naming, "object", sheet)
    _read(rows, naming, build, skip_bad)
    if all(value is ABSENT for _, value in values):
        raise TraceError(f"{rows.where} has no column {column!r} to group its facts by: choose from {fields[0]}.")
    groups: dict[Fact, list[str]] = {}
    for fact, value in values:
        groups[fact] = list(dict.fromkeys([*groups.get(fact, []), *_labels(column, value)]))
    return groups


def _labels(column: str, value: Any) -> list[str]:
    value = opened(plain_value(value))
    if isinstance(value, dict):
        if not value:
            return []
        raise TraceError(
            f"The column {column!r} has the parts {', '.join(value)}: name one, as in {column}.{next(iter(value))}."
        )
    if isinstance(value, list):
        return [label for item in value for label in _labels(column, item)]
    if is_missing(value):
        return []
    return [str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()]
