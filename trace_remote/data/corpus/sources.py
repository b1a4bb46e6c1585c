"""Reference paragraphs about subjects: from a file of any size, or from Wikipedia."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from trace_remote.data import bundled
from trace_remote.data.corpus.ranking import Paragraph, best_paragraphs
from trace_remote.data.readers.published import PUBLISHED
from trace_remote.data.readers.records import plain_name
from trace_remote.data.readers.rows import Row
from trace_remote.data.readers.tables import json_lines, json_rows, parquet_rows
from trace_remote.data.text_files import format_of, open_text, require_small, text_lines
from trace_remote.errors import TraceError

WIKIPEDIA = "wikipedia"
WRAPPED_WIDTH = 120


@dataclass(frozen=True)
class Corpus:
    """Reference paragraphs about subjects. Get one from `read_corpus`.

    Iterating over a corpus gives each paragraph's title and text. Its file is read afresh each time, so that its size
    costs no memory.

    Attributes:
        path: The file that holds the paragraphs.

    Examples:
        >>> title, text = next(iter(tr.read_corpus("builtin")))
        >>> isinstance(text, str)
        True
    """

    path: Path

    @property
    def is_builtin(self) -> bool:
        """Whether these are the model-written paragraphs that come with the library."""
        return self.path == bundled.PARAGRAPHS

    @property
    def name(self) -> str:
        """The corpus's label in results."""
        return bundled.BUILTIN if self.is_builtin else self.path.name

    def __iter__(self) -> Iterator[Paragraph]:
        """Each paragraph's title and text."""
        for place, row in _READERS.get(format_of(self.path), _json_rows)(self.path):
            if isinstance(row, TraceError):
                raise TraceError(f"{self.path}, {place}: {row} Plain text belongs in a .txt file.")
            row = {"text": row} if isinstance(row, str) else row
            fields = {plain_name(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}
            if not isinstance(fields.get("text", 0), str | None):
                raise TraceError(
                    f'{self.path}, {place}, has no text: give each record a "text", and perhaps a "title".'
                )
            # Dumps of Wikipedia hold an article a record.
            for text in (fields["text"] or "").split("\n\n"):
                if text.strip():
                    yield str(fields.get("title") or ""), text

    def about(self, subjects: Iterable[str]) -> dict[str, list[str]]:
        """Find the paragraphs about each subject.

        Args:
            subjects: The names to look for.

        Returns:
            For each subject, the paragraphs whose text or title holds it. Of more than 100, the best 100 by BM25.

        Examples:
            >>> found = tr.read_corpus("builtin").about(["Windows XP"])
            >>> "Microsoft" in found["Windows XP"][0]
            True
        """
        return best_paragraphs(self, subjects)


class Wikipedia(Corpus):
    """What a search of Wikipedia finds for each subject. It can't be read through."""

    def __iter__(self) -> Iterator[Paragraph]:
        return iter(())

    def about(self, subjects: Iterable[str]) -> dict[str, list[str]]:
        from trace_remote.data.corpus.wikipedia import search

        return {subject: best_paragraphs(found, [subject])[subject] for subject, found in search(sorted(subjects))}


def _json_rows(path: Path) -> Iterator[Row]:
    """One JSON list, which must fit in memory; or a record a line, of any size."""
    with open_text(path) as file:
        is_list = file.read(1000).lstrip().startswith("[")
    if not is_list:
        return json_lines(path)
    require_small(path, "write it as JSON Lines, which may be of any size")
    return cast(Iterator[Row], json_rows(path))


def _text_rows(path: Path) -> Iterator[Row]:
    """A paragraph a line; but in a file with blank lines, short lines next to each other are one that was wrapped."""
    top = [number for number, _ in itertools.islice(text_lines(path), 1000)]
    has_blank_lines = bool(top) and top[-1] - top[0] >= len(top)
    lines: list[str] = []
    last = 0
    for number, line in text_lines(path):
        if lines and not (
            has_blank_lines and number == last + 1 and len(lines[-1]) <= WRAPPED_WIDTH and len(lines) < 200
        ):
            yield f"line {last}", {"text": " ".join(lines)}
            lines = []
        lines.append(line.strip())
        last = number
    yield f"line {last}", {"text": " ".join(lines)}


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {".parquet": parquet_rows, ".txt": _text_rows, ".md": _text_rows}


def read_corpus(source: str | os.PathLike | Corpus) -> Corpus:
    """Open a corpus: paragraphs that say which words belong with a subject.

    Args:
        source: A file or a name. The file is JSON, JSON Lines or Parquet, with a "text" and perhaps a "title" in each
            record, or else a .txt file. A text file may be gzipped. The name "builtin" gives model-written paragraphs
            about the bundled subjects, and "wikipedia" sends each subject to Wikipedia's search.

    Returns:
        The corpus. Its paragraphs are read only when they are needed.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("notes.txt").write_text("Lima is in Peru.")
        >>> tr.read_corpus("notes.txt").about(["Lima"])
        {'Lima': ['Lima is in Peru.']}
    """
    if isinstance(source, Corpus):
        return source
    if source == WIKIPEDIA:
        return Wikipedia(Path(WIKIPEDIA))
    corpus = Corpus(bundled.PARAGRAPHS if source == bundled.BUILTIN else Path(source).expanduser())
    if next(iter(corpus), None) is None:
        raise TraceError(f"{corpus.path} holds no paragraphs: name another corpus.")
    return corpus


def default_corpus(sources: Iterable[str]) -> Corpus | None:
    """For facts from these sources. Users' own subjects are never sent anywhere unasked."""
    names = set(sources)
    if names == {bundled.BUILTIN}:
        return read_corpus(bundled.BUILTIN)
    return read_corpus(WIKIPEDIA) if names <= set(PUBLISHED) else None
