"""The exception that means "you can fix this"; anything else is a bug."""


class TraceError(ValueError):
    """A mistake or a limit. Its message is one line that gives the cause and the remedy."""


class UnreachableError(TraceError):
    """A service did not answer. What needed it can be done later."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require_known_format(version: int, newest: int, path: object) -> None:
    if version > newest:
        raise TraceError(
            f"{path} has format version {version}, and this release reads up to {newest}: upgrade trace-remote."
        )
