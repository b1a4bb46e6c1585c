"""What users pass to the public functions: a common slip works, or is answered with what to write."""

from __future__ import annotations

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from trace_remote.data.fact import Fact
from trace_remote.data.readers.pairs import read_pairs
from trace_remote.data.readers.reading import read_edits, read_facts
from trace_remote.errors import CallError, TraceError
from trace_remote.experiments.corruptions import as_corruption
from trace_remote.experiments.measurement import loaded
from trace_remote.experiments.scores import as_score
from trace_remote.progress import as_progress, is_notebook
from trace_remote.validation import as_flag

SLOW_SECONDS = 1
"""A step that is quicker gets no bar, unless bars were asked for."""


def model_or_lazy(model: Any) -> Any:
    from trace_remote.api.lazy import LazyModel

    if isinstance(model, str | os.PathLike):
        return LazyModel(model)
    return model if isinstance(model, LazyModel) else loaded(model)


def _records(given: Any, read: Callable[[Any], list]) -> Any:
    """Facts as they are; anything that can be read, read."""
    if isinstance(given, Fact):
        return [given]
    if isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "itertuples"):
        return read(given)
    listed = list(given) if isinstance(given, Iterable) else [given]
    return read(listed) if listed and all(isinstance(row, Mapping) for row in listed) else listed


def _edit(edit: Any) -> Any:
    from trace_remote.editing.edit import Edit, load_edit

    if not isinstance(edit, Edit | str | os.PathLike):
        raise TraceError(f"The edit is a {type(edit).__name__}: pass what tr.edit gives, or the path of its file.")
    return edit if isinstance(edit, Edit) else load_edit(edit)


def _store(store: Any) -> Any:
    if not isinstance(store, str | os.PathLike):
        raise TraceError(f"The store is {store!r:.60}: give the path of a folder, as in store='store'.")
    return store


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "model": loaded,
    "facts": functools.partial(_records, read=read_facts),
    "requests": functools.partial(_records, read=read_edits),
    "pairs": functools.partial(_records, read=read_pairs),
    "edit": _edit,
    "noise": as_corruption,
    "progress": as_progress,
    "store": _store,
}


def public[Function: Callable[..., Any]](function: Function) -> Function:
    """Check and convert a function's arguments by their names. Its `**options` are those of an `Editor`."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    by_position = [name for name, own in parameters.items() if own.kind is own.POSITIONAL_OR_KEYWORD]
    by_name = [name for name, own in parameters.items() if own.kind is own.KEYWORD_ONLY]
    takes_lazy = "model" in parameters and "LazyModel" in str(parameters["model"].annotation)
    conversions = _CONVERSIONS | ({"model": model_or_lazy} if takes_lazy else {})

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if len(args) > len(by_position):
            raise CallError(
                f"{function.__name__} takes only {', '.join(by_position)} by position: give "
                f"{args[len(by_position)]!r:.40} under its name, one of {', '.join(f'{name}=' for name in by_name)}."
            )
        if "options" not in parameters:
            require_known(function.__name__, options, list(parameters))
        given = signature.bind(*args, **options)
        for name, value in given.arguments.items():
            default = parameters[name].default
            if isinstance(default, bool):
                given.arguments[name] = as_flag(name, value)
            elif name in conversions and not (value is None and default is None):
                given.arguments[name] = conversions[name](value)
        for name, convert in (("corruption", as_corruption), ("score", as_score)):
            if given.arguments.get(name) is not None:
                given.arguments[name] = convert(given.arguments[name], given.arguments.get("facts"))
        if "progress" in parameters and "progress" not in given.arguments and is_notebook():
            given.arguments["progress"] = as_progress(True, delay=SLOW_SECONDS)
        return function(*given.args, **given.kwargs)

    return cast(Function, checked)


def require_known(function: str, options: Iterable[str], known: list[str]) -> None:
    for name in options:
        if name not in known:
            if name in ("lead_in", "chat", "bos"):
                raise CallError(
                    f"{name} is a choice for the model, not for {function}: write tr.load(..., {name}=...)."
                )
            close = difflib.get_close_matches(name, known, 1)
            remedy = f"write {close[0]}=" if close else f"choose from {', '.join(known)}"
            raise CallError(f"{function} has no option {name!r}: {remedy}.")
