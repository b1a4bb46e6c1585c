"""Which field of a row is which: the names that published sets use, and the user's own."""

from __future__ import annotations

import re
from collections.abc import Mapping

from trace_remote.data.fact import as_text
from trace_remote.data.prompts import before_mask, slot_in
from trace_remote.data.readers.records import FieldPath, Record, path_of
from trace_remote.errors import TraceError

FIELDS = {
    "prompt": ("prompt", "src", "template"),
    "subject": ("subject",),
    "object": ("object", "attribute", "target_true", "ground_truth", "answers", "old"),
    "aliases": (
        *("aliases", "alias", "object_aliases", "obj_aliases", "o_aliases", "answer_aliases", "answer_alias"),
        *("possible_answers", "positive_list", "postive_list"),  # PEAK spells it so
    ),
    "relation": ("relation_id", "relation"),
    "new": ("new", "target_new", "new_object", "alt", "target_false"),
    "paraphrases": ("paraphrases", "paraphrase", "paraphrase_prompts", "rephrase_prompt", "rephrase"),
    "neighbours": ("neighbours", "neighbors", "neighborhood_prompts", "locality_prompt", "loc", "locality"),
    "neighbour_answers": ("neighbour_answers", "neighbor_answers", "locality_ground_truth", "loc_ans"),
    "generation_prompts": ("generation_prompts",),
    "portability": ("portability",),
}
"""The names under which each field is looked for. The first that is filled is read."""
OTHER_NAMES = {
    "prompt": ("prompts", "stem", "cloze", "pattern", "question", "query"),
    "subject": ("subjects", "sub_label", "subject_label", "subj", "entity"),
    "object": (
        *("target_old", "old_object", "obj_label", "object_label", "answer", "ans", "true", "obj"),
        *("possible_answers", "target"),
    ),
    "new": ("new_target", "false", "target"),
    "paraphrases": ("rephrase_prompts", "para_add_prompts"),
    "neighbours": ("locality_prompts", "locality_inputs"),
    "neighbour_answers": ("locality_answer", "locality_answers", "locality_ans"),
}
"""Names that can mean something else beside a name above. The first that a row has is read, even if it is empty."""
RELATION_BESIDE = {"sub_label": "predicate_id", "subj": "prop"}
"""A relation is part of a fact's id, so these count only in the layouts that name their subject so."""
SENTENCES = ("masked_sentences", "masked_sentence")
"""LAMA's are often long quotations, so the user's template comes first."""

REWRITE = "requested_rewrite"
MULTI_HOP = ("question", "questions", "answer", "answer_alias", "new_answer", "new_answer_alias")
"""Beside a requested_rewrite, these are about a chain of facts and not about the edited one."""
WORDINGS = re.compile(r"paraphrase|rephrase|^para_")
SCORED_ELSEWHERE = re.compile(
    rf"{WORDINGS.pattern}|portab|localit|neighbo|^(?:port|loc)(?:_|$)|hops?(?:_|$)|^questions$|^new_answer$"
    r"|^(?:posi?tive|nega?tive)_|specificity|forgetfulness|preservation|generali[sz]ation|compositionality|aliasing"
)
"""Fields by which some benchmark scores an edit."""


def label(field: str) -> str:
    return "new object" if field == "new" else field


def column_advice(field: str, name: str = "NAME") -> str:
    return f"--column {field}={name} (columns={{{field!r}: {name!r}}})"


class Naming:
    """What the user has said about a source: `columns`, `template` and `under`."""

    def __init__(
        self, columns: Mapping[str, str] | None = None, template: str | None = None, under: str | None = None
    ) -> None:
        if not isinstance(columns, Mapping | None):
            raise TraceError(f"The columns are {columns!r:.60}: write {column_advice('prompt')}.")
        self.columns = {"object" if field == "old" else field: path_of(name) for field, name in (columns or {}).items()}
        if unknown := sorted(self.columns.keys() - FIELDS.keys()):
            raise TraceError(f"There is no field {unknown[0]!r}: write FIELD=COLUMN, for any of {', '.join(FIELDS)}.")
        self.under: FieldPath = () if under is None else path_of(as_text("path for --under (under=)", under))
        self.template = "" if template is None else as_text("template", template)
        if self.template and not slot_in(before_mask(self.template)):
            raise TraceError(
                f"The template {template!r} has no place for the subject: write {{}} or [X] there, as in "
                "--template 'The capital of {} is' (template=...)."
            )
        taken = {".".join(path).removeprefix(f"{REWRITE}.").removesuffix(".str") for path in self.columns.values()}
        self._names = {field: [name for name in names if name not in taken] for field, names in FIELDS.items()}
        self._others = {field: [name for name in OTHER_NAMES.get(field, ()) if name not in taken] for field in FIELDS}

    def names_in(self, record: Record, field: str) -> list[str]:
        """The names in this record that may hold the field, best first."""
        if field in self.columns:
            return [name for name in self.columns[field][:1] if name in record]
        if usual := [name for name in self._names[field] if name in record]:
            return usual
        if field == "relation":
            beside = None if "subject" in self.columns else next(iter(self.names_in(record, "subject")), None)
            return [name for subject, name in RELATION_BESIDE.items() if subject == beside and name in record]
        return [name for name in self._others[field] if name in record][:1]

    def missing(self, header: list[str], answer: str) -> list[str]:
        """The needed fields that no column of a table could hold."""
        steps = dict.fromkeys(step for name in header for step in path_of(name))
        whole = {path_of(name) for name in header}
        if REWRITE in steps or any(self.under[:end] in whole for end in range(1, len(self.under) + 1)):
            return []
        has_prompt = "prompt" not in self.columns and (self.template or steps.keys() & SENTENCES)
        needed = ("subject", answer) if has_prompt else ("prompt", "subject", answer)
        return [field for field in needed if not self.names_in(steps, field)]

    def advice(self, field: str) -> str:
        """How to supply a field that was not found."""
        if field in self.columns:
            return f"check the name in {column_advice(field, '.'.join(self.columns[field]))}"
        template = ", or give one for all rows, as in --template 'The capital of {} is' (template=...)"
        return f"say which field holds the {label(field)} with {column_advice(field)}{template * (field == 'prompt')}"
