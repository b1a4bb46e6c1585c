"""Keep transformers and bitsandbytes from fetching compiled kernels from the Hub, which they do without asking."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from trace_remote.errors import TraceError


class KernelRefusedError(TraceError, FileNotFoundError):
    """Where a kernel is optional, transformers takes a missing file to mean that there is none, and does without."""


def _refuse(name: str, *args: Any, **options: Any) -> NoReturn:
    raise KernelRefusedError(
        f"This model wants the compiled kernel {name} from the Hub: allow that with trust_remote_code=True "
        "(--trust-remote-code)."
    )


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    from transformers.integrations import hub_kernels

    with ExitStack() as stack:
        if importlib.util.find_spec("kernels"):
            for module, name in ((importlib.import_module("kernels"), "get_kernel"), (hub_kernels, "get_kernel_hub")):
                if hasattr(module, name):
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, _refuse)
        # bitsandbytes would advise installing the kernel.
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        yield
