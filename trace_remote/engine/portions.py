"""Cut a list into portions of bounded size."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


def portions(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Runs of items whose sizes add up to no more than `most`. A larger item is alone."""
    first = total = 0
    for index, size in enumerate(sizes):
        if index > first and total + size > most:
            yield slice(first, index)
            first, total = index, 0
        total += size
    if sizes:
        yield slice(first, len(sizes))
