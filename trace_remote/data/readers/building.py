"""A Fact or an EditRequest from a row's fields, with notes on whatever was not taken as it stood."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from trace_remote.data.fact import Fact, is_placeholder
from trace_remote.data.prompts import SLOT
from trace_remote.data.readers.cells import Cells
from trace_remote.data.readers.consequences import multi_hop_of, portability_of
from trace_remote.data.readers.fields import (
    FIELDS,
    OTHER_NAMES,
    SCORED_ELSEWHERE,
    SENTENCES,
    WORDINGS,
    column_advice,
)
from trace_remote.data.readers.records import ABSENT, is_missing, opened, split_at_tags
from trace_remote.data.readers.values import answers_of, is_prompt_name, one_each, prompts_of, questions_of, texts_of
from trace_remote.data.request import EditRequest
from trace_remote.errors import TraceError

_UNSCORED = "These fields bear on an edit's score and are not scored: {}."
_DOUBTS = {
    "target": f"If it is an edit's new object, name the true one with {column_advice('object')}.",
    "target_old": f"If it is a wrong answer, as in CKnowEdit, use {column_advice('object', 'target_new')}.",
}
_OBJECT_NAMES = {*FIELDS["object"], *OTHER_NAMES["object"]}


class Builder:
    """Builds the items of one source, and gathers what to tell the user once about all of them."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)
        self._templated_relations: dict[str, None] = {}

    def note(self, message: str, example: str) -> None:
        """`message` has a `{}` for its first few examples."""
        if len(self._notes[message]) < 20:
            self._notes[message][example] = None

    def notes(self, template: str) -> list[str]:
        notes = [message.replace("{}", ", ".join(examples), 1) for message, examples in self._notes.items()]
        if template and not self._templated_relations:
            notes.append("Every row has a prompt of its own, so --template (template=) was not used.")
        if len(relations := list(self._templated_relations)) > 1:
            notes.append(
                f"One template was used for {len(relations)} relations ({', '.join(map(repr, relations[:5]))}). If it "
                "does not fit them all, split the file or give each row a template."
            )
        return notes

    def fact(self, cells: Cells) -> Fact:
        subject = _subject(cells)
        name, answers = self._true_answers(cells)
        if not answers:
            raise cells.lacks("object")
        if is_placeholder(answers[0]):
            raise TraceError(
                f"It has no true object, only the placeholder {answers[0]}: fill that in, or name another field with "
                f"{column_advice('object')}."
            )
        if name in _DOUBTS and "object" not in cells.naming.columns:
            self.note(f"The field {{}} is read as the true object. {_DOUBTS[name]}", name)
        shared = self._shared(cells, subject, answers[0])
        aliases = [*answers[1:], *self._aliases(cells, name, answers[0])]
        return Fact(**shared, object=answers[0], aliases=[alias for alias in aliases if not is_placeholder(alias)])

    def wordings(self, cells: Cells) -> Fact:
        fact = self.fact(cells)
        for name in filter(WORDINGS.search, cells.unread()):
            self.note(f"These fields are not scored: {{}}. To read one, use {column_advice('paraphrases')}.", name)
        return fact

    def request(self, cells: Cells) -> EditRequest:
        subject = _subject(cells)
        new_name, new = self._new_object(cells)
        old_name, answers = self._true_answers(cells)
        # A lone "target" is the new object, and an "answer" may only repeat it.
        is_the_new = old_name in new_name.split(".") or (old_name in OTHER_NAMES["object"] and answers[:1] == [new])
        if is_the_new and "object" not in cells.naming.columns:
            answers = []
        old = self._first_answer(old_name, answers)
        if is_placeholder(old):
            self.note("Requests whose true object is {} are read as having none, and get no preference scores.", old)
        request = EditRequest(
            **self._shared(cells, subject, new, old),
            object=new,
            old=old,
            neighbours=self._neighbours(cells),
            generation_prompts=list(prompts_of("generation_prompts", _several(cells, "generation_prompts"))),
            portability=self._portability(cells),
            multi_hop=multi_hop_of(cells),
        )
        for name in filter(SCORED_ELSEWHERE.search, cells.unread()):
            self.note(_UNSCORED, name)
        return request

    def _shared(self, cells: Cells, subject: str, *answers: str) -> dict[str, Any]:
        relation = next(iter(texts_of("relation", *cells.find("relation"))), "").strip()
        prompt, *other_prompts = self._prompts(cells, relation)
        for ending in (f" {answer}." for answer in answers if answer):
            if prompt.endswith(ending) and not prompt.endswith(f"{subject.strip()}."):
                prompt = prompt.removesuffix(ending)
                self.note("Whole sentences (in {}) are cut before their object.", _name(cells, "prompt"))
        # Where a whole prompt comes with its template, that says which mention is the subject.
        template = cells.at(("template",))
        before, slot, _ = template.partition(SLOT) if isinstance(template, str) else ("", "", "")
        before = "".join(texts_of("prompt", "template", before + SLOT)).removesuffix(SLOT)
        return {
            "prompt": prompt,
            "subject": subject,
            "relation": relation,
            "source": self._source,
            "subject_at": len(before) if slot and prompt.startswith(before + subject) else -1,
            "paraphrases": [*other_prompts, *prompts_of("paraphrases", _several(cells, "paraphrases"))],
        }

    def _prompts(self, cells: Cells, relation: str) -> list[str]:
        name, value = cells.find("prompt")
        if name == "stem" and isinstance(value, str):
            value = split_at_tags(value)
        elif name.endswith("s"):
            value = opened(value)
        if prompts := texts_of("prompt", name, value):
            return prompts
        if cells.naming.template:
            self._templated_relations[relation] = None
            return [cells.naming.template]
        for name in () if "prompt" in cells.naming.columns else SENTENCES:
            if sentences := texts_of("prompt", name, opened(cells.at((name,)))):
                return sentences
        raise cells.lacks("prompt")

    def _true_answers(self, cells: Cells) -> tuple[str, list[str]]:
        name, value = cells.find("object")
        return name, answers_of("object", name, value)

    def _aliases(self, cells: Cells, object_name: str, answer: str) -> list[str]:
        if "aliases" in cells.naming.columns:
            return answers_of("aliases", _name(cells, "aliases"), _several(cells, "aliases"))
        aliases = []
        is_usual_object = not _OBJECT_NAMES.isdisjoint(object_name.split("."))
        for name, value in cells.candidates("aliases"):
            found = answers_of("aliases", name, _by_lines(cells, name, value))
            if is_usual_object or answer in found:
                aliases += found
            elif found:  # they may belong to the field that the user chose not to read
                self.note(f"{{}} is not read. If it lists the object's aliases, use {column_advice('aliases')}.", name)
        if "object" not in cells.naming.columns and object_name != "answers":
            listed = answers_of("aliases", "answers", cells.at(("answers",)))
            aliases += listed if answer in listed else []
        return aliases

    def _new_object(self, cells: Cells) -> tuple[str, str]:
        name, value = cells.find("new")
        answers = answers_of("new", name, value)
        if not answers:
            raise cells.lacks("new")
        if len(answers) > 1 and (name == "false" or isinstance(opened(value), str)):
            raise TraceError(
                f"It has {len(answers)} new objects ({', '.join(answers):.80}): keep one, or take each row's first "
                f"with {column_advice('new', f'{name}.0')}."
            )
        return name, self._first_answer(name, answers)

    def _first_answer(self, name: str, answers: list[str]) -> str:
        if len(answers) > 1:
            self.note("Where several answers are listed ({}), an edit is scored on the first.", name)
        return next(iter(answers), "")

    def _portability(self, cells: Cells) -> list[tuple[str, str, str]]:
        name, value = cells.find("portability")
        try:
            return portability_of(value)
        except TraceError:
            if "portability" in cells.naming.columns:
                raise
            self.note(_UNSCORED, name)  # a layout that is not known must not stand in the way of the edit
            return []

    def _neighbours(self, cells: Cells) -> list[Any]:
        name, value = _name(cells, "neighbours"), _several(cells, "neighbours")
        separate, path = opened(_several(cells, "neighbour_answers")), cells.naming.columns.get("neighbours", ())
        has_separate = not is_missing(separate) and separate != []
        if not has_separate and any(map(is_prompt_name, path[1:])) and value is not ABSENT:
            if not is_prompt_name(path[-1]):
                raise TraceError(f"Name the answers to {name} too, with {column_advice('neighbour_answers', 'PATH')}.")
            value = cells.at(path[:-1])  # the answers stand beside the prompts
        if has_separate and isinstance(value, list) and any(isinstance(item, list) for item in value):  # not pairs
            questions: list[tuple[str, Any]] = [(prompt, None) for prompt in prompts_of("neighbours", value)]
        else:
            questions = list(questions_of(value))
        if has_separate and not questions:
            self.note(_UNSCORED, _name(cells, "neighbour_answers"))
        given = one_each(len(questions), separate) if has_separate and questions else [None] * len(questions)
        neighbours: list[Any] = []
        for (prompt, beside), other in zip(questions, given, strict=True):
            if beside is None and not has_separate:
                neighbours.append(prompt)
            else:
                answers = answers_of("object", name, other if beside is None else beside)
                neighbours.append((prompt, self._first_answer(name, answers)))
        return neighbours


def _name(cells: Cells, field: str) -> str:
    return cells.find(field)[0]


def _subject(cells: Cells) -> str:
    name, value = cells.find("subject")
    subjects = list(dict.fromkeys(texts_of("subject", name, value)))
    if not subjects:
        raise cells.lacks("subject")
    if len(subjects) > 1:
        advice = column_advice("subject", f"{name}.0")
        raise TraceError(f"It has {len(subjects)} subjects: write a record for each, or pick one with {advice}.")
    return subjects[0]


def _several(cells: Cells, field: str) -> Any:
    return _by_lines(cells, *cells.find(field))


def _by_lines(cells: Cells, name: str, value: Any) -> Any:
    """A table's cell holds several things one to a line. Under a singular name, a line break is part of the one."""
    value = opened(value)
    if isinstance(value, str) and cells.is_table and name.endswith("s"):
        return [line for line in value.splitlines() if line.strip()]
    return value
