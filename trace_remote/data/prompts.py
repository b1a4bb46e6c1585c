"""Where the subject stands in a prompt, and where the prompt ends and its object begins."""

from __future__ import annotations

import regex

from trace_remote.errors import TraceError

SLOT = "{}"
BLANKS = " \t\r\xa0"

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
# Korean has spaces, but writes its particles onto the name.
_WORD_CHARACTER = regex.compile(rf"(?![{UNSPACED}\p{{Hangul}}])[\p{{L}}\p{{N}}\p{{M}}]")
_TAKES_NO_SPACE = regex.compile(rf"""(?:[{UNSPACED}\u3000-\u303f\uff00-\uff65\p{{Ps}}\p{{Pi}}\n]|\s["']|\p{{L}}-)\Z""")

_SLOTS = (SLOT, "[X]", "{subject}", "<subject>")
# Underscores have other uses, so they are a mask only at the end.
_MASK = regex.compile(r"\[Y\]|\b_X_\b|\{object\}|<extra_id_0>|(?i:[\[<](?:mask|blank)[\]>])|(?<!_)_{3,}+(?=\W*+\Z)")
_ENDS_SENTENCE = regex.compile(r"[^\p{L}\p{N}]*+\Z|[\s\p{Pe}\p{Pf}\"']*+(?:[.!?]\s+\p{Lu}|[。！？])")
_UNLABELLED = r"(?:(?!User:|Assistant:).)*+"
_TURN_LABELS = regex.compile(
    rf"(?s){_UNLABELLED}(?<!\S)User:(?!\s*Assistant:){_UNLABELLED}(?<=\s)Assistant:{_UNLABELLED}"
)
_ELISION = regex.compile(r"\p{L}['’]\Z|\p{Sc}\Z")


def _is_whole(text: str, start: int, end: int) -> bool:
    def splits_word(at: int) -> bool:
        return 0 < at < len(text) and all(_WORD_CHARACTER.match(character) for character in text[at - 1 : at + 1])

    return not splits_word(start) and not splits_word(end)


def find_whole(name: str, text: str) -> list[int]:
    """Every offset at which `name` stands in `text` as whole words: "India" is not in "Indiana"."""
    found = []
    at = text.find(name)
    while at >= 0:
        if _is_whole(text, at, at + len(name)):
            found.append(at)
        at = text.find(name, at + 1)
    return found


def join(prompt: str, answer: str) -> str:
    """The two, joined as natural text would join them."""
    return prompt + ("" if _TAKES_NO_SPACE.search(prompt[-2:]) else " ") + answer


def slot_in(prompt: str, subject: str = "") -> str:
    """The mark that stands for the subject in this prompt, if there is one. The subject's own braces are no mark."""
    return next((slot for slot in _SLOTS if slot in prompt and not (slot in subject and subject in prompt)), "")


def before_mask(prompt: str, subject: str = "") -> str:
    """The words before the object's mask, which are all that a model reading from the left can use."""
    masks = [mask for mask in _MASK.finditer(prompt) if mask[0] not in subject]
    if not masks:
        return prompt
    before, after = prompt[: masks[0].start()], prompt[masks[0].end() :]

    def has_subject(text: str) -> bool:
        return bool(slot_in(text, subject) or (subject and find_in_any_case(subject, text)))

    if len(masks) > 1:
        problem = "has several masks"
    elif not before.strip() or (has_subject(after) and not has_subject(before)):
        problem = f"has {masks[0][0]} before the subject"
    elif not _ENDS_SENTENCE.match(after):
        problem = f"goes on after {masks[0][0]}, and the model would not see {after.strip()!r:.60}"
    elif _ELISION.search(before):
        problem = f"has {masks[0][0]} in the middle of a word"
    else:
        return before.rstrip(BLANKS)
    raise TraceError(f"The prompt {prompt!r:.200} {problem}: reword it so that the object comes last.")


def place(subject: str, prompt: str, at: int = -1) -> tuple[str, int]:
    """The whole prompt, and the subject's offset in it. The prompt may spell the subject in another letter case."""
    prompt = before_mask(prompt, subject)
    if at >= 0 and prompt.startswith(subject, at):
        return prompt, at
    in_both_turns = bool(_TURN_LABELS.fullmatch(prompt))  # all its mentions are then corrupted, so none is ambiguous
    if slot := slot_in(prompt, subject):
        if prompt.count(slot) > 1 and not in_both_turns:
            raise TraceError(f"The prompt {prompt!r} has several {slot}: keep the one that stands for the subject.")
        return prompt.replace(slot, subject), prompt.index(slot)
    found = find_whole(subject, prompt) or find_in_any_case(subject, prompt)
    if not found or (len(found) > 1 and not in_both_turns):
        problem = f"is ambiguous: it stands {len(found)} times in" if found else "is not a whole word of"
        raise TraceError(f"The subject {subject!r} {problem} {prompt!r}. Write {SLOT} in its place in the prompt.")
    return prompt, found[0]


def find_in_any_case(subject: str, prompt: str) -> list[int]:
    if subject.isupper() and len(subject) <= 3:  # "US" is not "us", nor "WHO" "Who"
        return find_whole(subject, prompt)
    matches = regex.finditer(regex.escape(subject), prompt, regex.IGNORECASE, overlapped=True)
    return [match.start() for match in matches if _is_whole(prompt, *match.span())]
