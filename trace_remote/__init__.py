"""See where a language model recalls a fact, and edit it.

The public names are listed in `__init__.pyi`. Each is imported when first used, so that reading results never waits
for torch.
"""

from __future__ import annotations

from typing import Any

import lazy_loader

from trace_remote import process

_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__:
        process.import_noisy_libraries()
    with process.tuned():  # an import can make PyTorch's first tensor
        globals()[name] = _find(name)
    return globals()[name]
