"""What a job can learn about the server that it runs on, and what it turns off there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nnsight
import torch

from trace_remote.engine.matrix_rate import matrix_rate
from trace_remote.engine.sites import module_at


def is_sandboxed(model: Any) -> bool:
    """A sandbox sees no weights, and has neither gradients nor a cache that lasts between passes."""
    return getattr(model.device, "type", None) == "meta"


def with_host(model: Any, block: str, function: Callable[..., Any], *args: Any) -> tuple[dict[str, Any], Any]:
    """The server's description, and `function`'s result."""
    with model.trace(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False):
        state = nnsight.save(module_at(model, block).input)
    host = {
        "device": state.device.type,
        "sandboxed": is_sandboxed(model),
        "rate": matrix_rate(str(state.device), str(state.dtype).removeprefix("torch."), gpu_size=4096),
    }
    return host, function(model, *args)


def without_autocast(model: Any, function: Callable[..., Any], *args: Any) -> Any:
    """A GPU server runs each job under autocast, which would round key statistics and edits to half precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return function(model, *args)


def nothing(model: Any) -> None:
    """A job whose only use is to get through the queue."""
