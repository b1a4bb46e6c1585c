"""The whole process: how it was launched, the few things that are done to it, and how each is undone."""

from __future__ import annotations

import functools
import os
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

SWITCH = "TRACE_REMOTE_TUNE_PROCESS"

# oneDNN and PyTorch each keep a kernel of 0.6 MB for the last 1,024 shapes, and packed rows have ever new ones.
_VARIABLES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "96"}
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    _VARIABLES["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages spare a CPU trace most of its page faults

# Slurm sets SLURM_NTASKS in a batch script too, which runs once. Only srun sets the step's own count.
_UNDER_SRUN = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS", "LOCAL_RANK": "SLURM_LOCALID"}


def launch_variable(name: str) -> str | None:
    """torchrun's RANK, WORLD_SIZE or LOCAL_RANK; or what srun says in their place, unless it started a terminal."""
    is_terminal = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # the variable alone is handed down to later steps
    is_srun = "SLURM_STEP_NUM_TASKS" in os.environ and not is_terminal
    has_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return os.environ.get(_UNDER_SRUN[name] if is_srun and not has_rank else name)


def may_tune() -> bool:
    """Whether memory may be tuned in the ways that can't be taken back."""
    return os.environ.get(SWITCH) != "0"


def tuned() -> AbstractContextManager[None]:
    """PyTorch reads these variables once, when it first needs them, so they need not stay in the environment."""
    return variables_set(_VARIABLES if may_tune() else {})


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """For a while. Those that the user has set are left alone."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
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
