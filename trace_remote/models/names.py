"""What a model's name says: `MODEL`, `MODEL@REVISION`, `MODEL+chat`, or `MODEL@REVISION+chat`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from trace_remote.errors import TraceError

CHAT = "+chat"
_ON_THE_HUB = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)([@+].*)", re.S)
"""A repository's name, which can hold neither sign, and what follows it."""


@dataclass(frozen=True)
class ModelName:
    source: str
    """A repository on the Hub, or a folder."""
    revision: str | None = None
    chat: bool = False
    suffix: str = ""
    """What the name itself says of those two. Options stay out of the label, which is a part of each run's key."""

    @property
    def label(self) -> str:
        return os.path.normpath(self.source).replace(os.sep, "/") + self.suffix

    def label_of_base(self, base: str) -> str:
        """That of the model under the adapter which has this name."""
        return ModelName(base).label + CHAT * self.suffix.endswith(CHAT)

    def label_with(self, adapter: ModelName) -> str:
        """That of this model under an adapter."""
        return f"{self.label} + {adapter.label}" if "@" in self.suffix else adapter.label + self.suffix


def read_name(
    name: str | os.PathLike, *, revision: str | None = None, chat: bool | None = None, bos: bool | None = None
) -> ModelName:
    """The name together with these options of `load`, which must not contradict it."""
    text = os.fspath(name)
    source, rest = _split(text)
    says_chat = rest.endswith(CHAT) or rest.startswith(f"{CHAT}@")
    rest = rest.removesuffix(CHAT) if rest.endswith(CHAT) else rest.removeprefix(CHAT * says_chat)
    if rest and not re.fullmatch(r"@[^@+\s]+", rest):
        raise TraceError(
            f"There is no folder {text}, and a model's name can't end in {text.removeprefix(source)!r}: write "
            "MODEL@REVISION, MODEL+chat or MODEL@REVISION+chat. For an adapter, give its own name or use --adapter."
        )
    named = rest.removeprefix("@") or None
    if named and revision not in (None, named):
        raise TraceError(f"{text} names the revision {named}, but --revision (revision=) says {revision}: give one.")
    if (named or revision) and Path(source).is_dir():
        raise TraceError(
            f"{source} is a folder, so it has no revision {named or revision}: only models on the Hub have revisions. "
            "Name the folder of that checkpoint."
        )
    if says_chat and chat is False:
        raise TraceError(f"{text} asks for the chat template, but chat=False turns it off: leave out one of them.")
    if says_chat and bos is not None:
        raise TraceError(
            f"The chat template of {text} decides on the beginning-of-sequence token: leave out "
            f"{'--bos' if bos else '--no-bos'} (bos=), or {CHAT}."
        )
    return ModelName(source, named or revision, says_chat or bool(chat), rest + CHAT * says_chat)


def _split(text: str) -> tuple[str, str]:
    """The folder or repository, and what follows it. The longest folder that exists comes first."""
    for end in [len(text), *(sign.start() for sign in reversed(list(re.finditer("[@+]", text))))]:
        if end and Path(text[:end]).is_dir():
            return text[:end], text[end:]
    found = _ON_THE_HUB.fullmatch(text)
    return (found[1], found[2]) if found else (text, "")
