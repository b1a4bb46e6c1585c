"""Keep transformers from printing while all goes well."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

SLOW_SECONDS = 5


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No warnings, and a progress bar only for what is slow. Downloads keep theirs."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": SLOW_SECONDS}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
