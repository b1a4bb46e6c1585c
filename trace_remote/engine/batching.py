"""Cut cases into jobs of about a given amount of work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from trace_remote.engine.branches import Case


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
    total = 0
    for label in labels:
        case = plan(label)
        cost = work(case, layers)
        if job and (total + cost > most_work() or len(job) == most_cases):
            yield job
            job, total = {}, 0
        job[label] = case
        total += cost
    if job:
        yield job
