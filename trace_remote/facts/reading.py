"""`read_facts` and `read_edits`: one reader for files, names, tables in memory and lists of records."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trace_remote.errors import TraceError
from trace_remote.facts import bundled
from trace_remote.facts.fact import Fact
from trace_remote.facts.fields import Cells, fact_of, field_names, plain_name, request_of
from trace_remote.facts.published import PUBLISHED, download
from trace_remote.facts.request import EditRequest, with_paraphrases
from trace_remote.facts.tables import Header, Row, numbered, read_rows, under_header

log = logging.getLogger(__name__)
Item = TypeVar("Item", bound=Fact)

MAX_ROWS = 1_000_000
NAMED_ROWS = 20


def read_facts(
    source: Any, columns: Mapping[str, str] | None = None, *, skip_bad: bool = False, sheet: str | None = None
) -> list[Fact]:
    """The facts in a file or a table.

    Args:
        source: A JSON, JSON Lines, CSV, TSV, xlsx or Parquet file; "builtin", "known_1000" or "counterfact"; a
            DataFrame, a Hugging Face dataset or a list of dicts.
        columns: Your column's name for any field, as in `{"prompt": "question"}`.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook, if several hold facts.

    >>> len(read_facts("builtin"))
    300
    """
    return _read(source, bundled.FACTS, "object", fact_of, columns, skip_bad, sheet)


def read_edits(
    source: Any, columns: Mapping[str, str] | None = None, *, skip_bad: bool = False, sheet: str | None = None
) -> list[EditRequest]:
    """The edit requests in a file or a table. The arguments are those of `read_facts`."""
    return _read(source, bundled.EDITS, "new", request_of, columns, skip_bad, sheet)


def read_paraphrases(
    source: Any, columns: Mapping[str, str] | None = None, *, skip_bad: bool = False, sheet: str | None = None
) -> list[EditRequest]:
    """The facts that have several wordings, each once. The arguments are those of `read_facts`."""
    return with_paraphrases(_read(source, bundled.EDITS, "object", fact_of, columns, skip_bad, sheet))


def _read(
    source: Any,
    builtin: Path,
    answer: str,
    build: Callable[[Cells, str], Item],
    columns: Mapping[str, str] | None,
    skip_bad: bool,
    sheet: str | None,
) -> list[Item]:
    columns = {"object" if field == "old" else field: name for field, name in (columns or {}).items()}
    names = field_names(columns)

    def is_header(cells: list[str]) -> bool:
        found = {plain_name(cell) for cell in cells}
        return "requested_rewrite" in found or all(found & {*names[field]} for field in ("prompt", "subject", answer))

    header = Header(
        is_header,
        f"that names the prompt, the subject and the {answer.replace('new', 'new object')}: add one, or say which "
        f"column is which, as in --column {answer}=NAME (columns={{{answer!r}: NAME}}).",
        sheet,
    )
    where, label, rows = _open(source, builtin, header)
    items: list[Item] = []
    bad: list[str] = []
    for place, row in _unwrap(rows) if isinstance(rows, Mapping) else rows:
        if len(items) + len(bad) == MAX_ROWS:
            raise TraceError(f"{where} has more than {MAX_ROWS:,} rows: split it, or keep the rows you need.")
        try:
            if isinstance(row, TraceError):
                raise row
            cells = Cells(row, names)
            if not items and (absent := [field for field in columns if not cells.has(field)]):
                raise TraceError(f"It has no column {names[absent[0]][0]!r} for the {absent[0]}: check that name.")
            items.append(build(cells, label))
        except TraceError as error:
            bad.append(f"{where}, {place}: {error}")
            if not skip_bad:
                raise TraceError(f"{bad[0]} To go on without such rows, use --skip-bad (skip_bad=True).") from None
    if not items:
        raise TraceError(bad[0] if bad else f"{where} holds no facts: add rows with a prompt, a subject and an object.")
    for problem in bad[:NAMED_ROWS]:
        log.warning("Skipped %s", problem)
    if bad:
        log.warning("Skipped %d of the %d rows of %s.", len(bad), len(bad) + len(items), where)
    return items


def _open(source: Any, builtin: Path, header: Header) -> tuple[str, str, Iterator[Row] | Mapping[str, Any]]:
    """What to call the source in messages and in results, and its rows."""
    if isinstance(source, str) and source in (bundled.BUILTIN, *PUBLISHED):
        path = download(source) if source in PUBLISHED else builtin
        return str(path), source, read_rows(path, header)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return str(path), path.name, read_rows(path, header)
    where = f"The {type(source).__name__}"
    if hasattr(source, "itertuples"):
        table = source.reset_index(drop=not any(source.index.names), allow_duplicates=True)
        cells = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        places = (f"index {label}" for label in source.index)
        return where, "", under_header(list(map(str, table.columns)), zip(places, map(list, cells), strict=True))
    if isinstance(source, Mapping) and any(hasattr(split, "features") for split in source.values()):
        raise TraceError(
            f"{where} has the splits {', '.join(source)}: pass one, as in dataset[{next(iter(source))!r}]."
        )
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise TraceError(
            f"{where} is no source of facts: give a path, a name, a DataFrame, a dataset or a list of dicts."
        )
    return where, "", source if isinstance(source, Mapping) else numbered(source)


def _unwrap(content: Mapping[str, Any]) -> Iterator[Row]:
    """The rows of one JSON object: a relation, a table by columns, records under a key or by id, or a single fact."""
    if isinstance(content.get("samples"), list) and content.get("prompt_templates"):
        return _relation(content)
    subjects = next((value for name, value in content.items() if plain_name(name) == "subject"), None)
    if isinstance(subjects, list | Mapping):
        table = {name: dict(enumerate(own, 1)) if isinstance(own, list) else own for name, own in content.items()}
        columns = {name: column for name, column in table.items() if isinstance(column, Mapping)}
        keys = dict.fromkeys(key for column in columns.values() for key in column)
        return ((f"record {key}", {name: column.get(key) for name, column in columns.items()}) for key in keys)
    if subjects is None and "requested_rewrite" not in content:
        lists = {
            name: own for name, own in content.items() if isinstance(own, list) and own and isinstance(own[0], dict)
        }
        if len(lists) == 1:
            return numbered(*lists.values())
        if lists:
            return iter([("its top level", TraceError(f"It has the lists {', '.join(lists)}: keep one of them."))])
        if content and all(isinstance(record, Mapping) for record in content.values()):
            return ((f"record {key}", record) for key, record in content.items())
    return numbered([content])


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
