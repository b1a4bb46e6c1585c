"""The exception that means "you can fix this"; anything else is a bug."""


class TraceError(ValueError):
    """A mistake or a limit that you can do something about. Its message is one line with the cause and the remedy.

    Examples:
        >>> try:
        ...     tr.Fact("{} is in", "Rome", "")
        ... except tr.TraceError as error:
        ...     print(error)
        The object is '': give it as text that is not empty.
    """


class CallError(TraceError, TypeError):
    """Arguments that a function does not take."""


class RefusedEditError(TraceError):
    """Raised by `edit` when an edit fails its checks for harm to the rest of the model.

    Args:
        message: Which check failed, and what to try.
        probes: What the last try did to prompts about other subjects, as a dict for each prompt. It is kept as the
            attribute `probes`.

    Examples:
        >>> issubclass(tr.RefusedEditError, tr.TraceError)  # so `except tr.TraceError` catches it too
        True
    """

    def __init__(self, message: str, probes: list[dict] | None = None) -> None:
        super().__init__(message)
        self.probes = probes or []


class UnreachableError(TraceError):
    """A service did not answer. What needed it can be done later."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(message: str) -> bool:
    """By the message, since that is all that a CPU's allocator or a server gives."""
    return any(sign in message.lower() for sign in ("out of memory", "outofmemory", "can't allocate", "memoryerror"))


def require_known_format(version: int, newest: int, path: object) -> None:
    if version > newest:
        raise TraceError(
            f"{path} has format version {version}, and this release reads up to {newest}: upgrade trace-remote."
        )
