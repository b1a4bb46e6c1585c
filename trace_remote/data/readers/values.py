"""Text, answers and further prompts, from the shapes that a field's value comes in."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from trace_remote.data.readers.fields import FIELDS, OTHER_NAMES, column_advice
from trace_remote.data.readers.records import INVISIBLE, Record, is_missing, opened, plain_value, split_at_tags
from trace_remote.errors import TraceError

_TEXT_NAMES = ("str", "value", "text", "label", "name")
_PROMPT_NAMES = (*FIELDS["prompt"], *OTHER_NAMES["prompt"], "loc", "locality_prompt")
_ANSWER_NAMES = (*FIELDS["object"], *OTHER_NAMES["object"], *FIELDS["neighbour_answers"])
_YEAR_AS_FLOAT = re.compile(r"(?:1\d|20)\d\d\.0")


def text_of(field: str, value: Any) -> str:
    value = plain_value(value)
    if isinstance(value, TraceError):
        raise TraceError(f"Its {field} is {value}")
    if is_missing(value):
        return ""
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value).removesuffix(".0")
    if not isinstance(value, str):
        kind = type(value).__name__
        raise TraceError(
            f"Its {field} is a {kind}, not text: give it as text (in Excel, format the cell so, and retype)."
        )
    if _YEAR_AS_FLOAT.fullmatch(value):
        raise TraceError(f"Its {field} is {value}, as pandas writes a year in a column of floats: write {value[:-2]}.")
    # None of these differences shows on the screen, and all would change the tokens.
    return unicodedata.normalize("NFC", value).translate(INVISIBLE).replace("\r\n", "\n")


def texts_of(field: str, name: str, value: Any) -> list[str]:
    """Every text in a value: one, lists of them, or records such as {"str": ..., "id": ...} with their aliases."""
    value = plain_value(value)
    if isinstance(value, Mapping):
        value = opened(value)
    if isinstance(value, dict):
        text_key = next((key for key in _TEXT_NAMES if key in value), None)
        if text_key is None and value:
            advice = column_advice(field, f"{name}.{next(iter(value))}")
            raise TraceError(f"Its {field} has the parts {', '.join(value)}: name one, as in {advice}.")
        value = [value.get(text_key), opened(value.get("aliases")) if field == "object" else None]
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts_of(field, name, item)]
    return [text for text in [text_of(field, value)] if text.strip()]


def answers_of(field: str, name: str, value: Any) -> list[str]:
    """The different answers in a value, which may be a list written into a cell."""
    texts = texts_of(field, name, opened(value))
    return list(dict.fromkeys(answer.strip() for text in texts for answer in split_at_tags(text)))


def prompts_of(field: str, value: Any) -> Iterator[str]:
    """Every prompt in lists and in records, which may sort them into kinds."""
    value = opened(value)
    if isinstance(value, dict):
        key = _first(value, (*_PROMPT_NAMES, "str"))
        value = list(value.values()) if key is None else [value[key]]
    if isinstance(value, list):
        for item in value:
            yield from prompts_of(field, item)
    elif not is_missing(value) and not isinstance(value, bool):  # a flag of that name
        yield text_of(field, value)


def questions_of(value: Any, is_item: bool = False) -> Iterator[tuple[str, Any]]:
    """Every neighbour's prompt, with its answers if they are beside it and otherwise None."""
    value = opened(value)
    if isinstance(value, dict):
        if (key := _first(value, _PROMPT_NAMES)) is not None:
            yield from _with_answers(value, key)
        elif _first(value, _ANSWER_NAMES) is not None:
            raise TraceError(f"A neighbour has no prompt among its fields ({', '.join(value)}): name one prompt.")
        else:  # KnowEdit and EasyEdit sort them into kinds
            for kind in value.get("test_queries", value.values()):
                yield from questions_of(kind)
    elif isinstance(value, list) and is_item and value and isinstance(value[0], str):
        if len(value) > 2:
            raise TraceError(f"The neighbour {value!r:.60} has {len(value)} items: write it as [prompt, answer].")
        yield text_of("neighbours", value[0]), value[1] if len(value) == 2 else None
    elif isinstance(value, list):
        for item in value:
            yield from questions_of(item, True)
    elif not is_missing(value):
        yield text_of("neighbours", value), None


def one_each(count: int, answers: Any) -> list[Any]:
    """The answers of so many neighbours, from one for all or one for each."""
    answers = opened(answers)
    if count == 1 or not isinstance(answers, list):
        return [answers] * count
    if len(answers) not in (1, count):
        raise TraceError(f"It has {count} neighbours and {len(answers)} answers for them: give one for each.")
    return answers * (count // len(answers))


def is_prompt_name(name: str) -> bool:
    return name in _PROMPT_NAMES


def _with_answers(record: Record, name: str) -> Iterator[tuple[str, Any]]:
    prompts = opened(record[name])
    prompts = prompts if isinstance(prompts, list) else [prompts]
    if all(map(is_missing, prompts)):
        return
    if (answer := _first(record, _ANSWER_NAMES)) is None:
        raise TraceError(
            f"A neighbour has no answer among its fields ({', '.join(record)}): name the prompts and the answers by "
            f"their paths, with {column_advice('neighbours', 'PATH')} and {column_advice('neighbour_answers', 'PATH')}."
        )
    for prompt, answers in zip(prompts, one_each(len(prompts), record[answer]), strict=True):
        if not is_missing(prompt):
            yield text_of("neighbours", prompt), [] if is_missing(answers) else answers


def _first(record: Record, names: tuple[str, ...]) -> str | None:
    present = [name for name in names if name in record]
    return next((name for name in present if not is_missing(record[name])), next(iter(present), None))
