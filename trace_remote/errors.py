"""The exception that means "you can fix this"; anything else is a bug."""


class TraceError(ValueError):
    """A mistake or a limit. Its message is one line that gives the cause and the remedy."""


class UnreachableError(TraceError):
    """A service did not answer. What needed it can be done later."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
