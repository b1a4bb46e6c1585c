"""The few things that are done to the whole process, and how each is undone or switched off."""

from __future__ import annotations

import functools
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SWITCH = "TRACE_REMOTE_TUNE_PROCESS"

# oneDNN and PyTorch each keep a kernel of 0.6 MB for the last 1,024 shapes, and packed rows have ever new ones.
_VARIABLES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "96"}
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    _VARIABLES["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages spare a CPU trace most of its page faults


def may_tune() -> bool:
    """Whether memory may be tuned in the ways that can't be taken back."""
    return os.environ.get(SWITCH) != "0"


@contextmanager
def tuned() -> Iterator[None]:
    """PyTorch reads these variables once, when it first needs them, so they need not stay in the environment."""
    added = {name: value for name, value in _VARIABLES.items() if may_tune() and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@functools.cache
def import_noisy_libraries() -> None:
    """Import ahead of time those that would draw a random number or print a warning wherever they are first used."""
    state = random.getstate()
    import rich.style  # noqa: F401

    random.setstate(state)
    with warnings.catch_warnings():
        # In a notebook without widgets, tqdm says this, and then draws its bars as text.
        warnings.filterwarnings("ignore", message="IProgress not found")
        import tqdm.auto  # noqa: F401
