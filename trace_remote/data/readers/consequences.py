"""The questions whose answers should change with an edit: KnowEdit's portability, and MQuAKE's multi-hop questions."""

from __future__ import annotations

from typing import Any

from trace_remote.data.readers.cells import Cells
from trace_remote.data.readers.fields import REWRITE
from trace_remote.data.readers.records import is_blank, is_missing, opened
from trace_remote.data.readers.values import answers_of, is_prompt_name, prompts_of, questions_of
from trace_remote.data.request import MultiHop
from trace_remote.errors import TraceError


def portability_of(value: Any) -> list[tuple[str, str, str]]:
    """Each prompt that has an answer, with the first of its answers and its kind."""
    value = opened(value)
    if isinstance(value, dict) and "new_question" in value:  # the portability sets of Yao et al.
        value = {"one_hop": {"prompt": value["new_question"], "answer": value.get("new_answer")}}
    is_by_kind = isinstance(value, dict) and not any(map(is_prompt_name, value))
    found = []
    for kind, part in sorted(value.items()) if is_by_kind else [("", value)]:
        for prompt, answers in questions_of(part):
            if answers is None:
                raise TraceError(f"The portability prompt {prompt!r:.60} has no answer: give one beside it.")
            found += [(prompt, answer, kind) for answer in answers_of("object", "portability", answers)[:1]]
    return found


def multi_hop_of(cells: Cells) -> MultiHop | None:
    """They stand beside the list of a case's rewrites."""
    chain = next((level.record for level in cells.levels if level.is_another_fact and "new_answer" in level.record), {})
    name = "questions" if "questions" in chain else "question"
    if is_missing(chain.get("new_answer")) or is_blank(chain.get(name)):
        return None
    cells.read |= {name, "new_answer", "new_answer_alias"}
    answers = [text for key in ("new_answer", "new_answer_alias") for text in answers_of("object", key, chain.get(key))]
    rewrites = opened(cells.at((REWRITE,)))
    edits = sum(not is_blank(rewrite) for rewrite in rewrites) if isinstance(rewrites, list) else 1
    return MultiHop(list(prompts_of("questions", chain[name])), answers, edits)
