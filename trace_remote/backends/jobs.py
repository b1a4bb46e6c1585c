"""Cut cases into jobs of about a given amount of work."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from trace_remote.engine.patching.branches import Case

MOST_TOP_TOKENS = 2**23
"""In a job's answers. They cost little work, but are all held until the job has been stored."""


def work(case: Case, layers: int) -> int:
    """About how many tokens the case sends through a block, for sizing jobs."""
    end = case["reads"][-1] + 1
    total = 2 * end * layers
    for _, patches in case["branches"]:
        start = min((patch[1] for patch in patches), default=end)
        total += max(end - start, 0) * (layers - min((patch[2] for patch in patches), default=layers)) + 4
    return total * case["samples"]


def batches(
    labels: Iterable[str], plan: Callable[[str], Case], layers: int, most_work: Callable[[], float], most_cases: int
) -> Iterator[dict[str, Case]]:
    """Cut cases into jobs. `most_work` is asked anew for each, so that it can follow the measured speed."""
    job: dict[str, Case] = {}
    total = total_top = 0
    for label in labels:
        case = plan(label)
        cost, top = work(case, layers), len(case["branches"]) * len(case["reads"]) * case["top_k"]
        if job and (total + cost > most_work() or total_top + top > MOST_TOP_TOKENS or len(job) == most_cases):
            yield job
            job, total, total_top = {}, 0, 0
        job[label] = case
        total, total_top = total + cost, total_top + top
    if job:
        yield job
