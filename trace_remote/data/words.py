"""Kinds of words, for telling an answer from the words that lead up to it."""

from __future__ import annotations

import regex

from trace_remote.data.prompts import UNSPACED

CASELESS_LETTER = regex.compile(r"\p{Lo}")
WORD = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]|(?:(?![{UNSPACED}\p{{Hangul}}])[\p{{L}}\p{{N}}\p{{M}}])+")
"""Where spaces don't end words, each character counts as one."""

FILLERS = frozenset(
    """
    a an the this that it its he his she her they their s is are was were be been being has have had do does did
    of in on at to by for from with as into also called named known located situated based answer name word
    typically usually generally commonly primarily mainly mostly officially currently simply approximately about
    professional
    el la le les l los las il lo der die das de del du des en à est es è ist
    是 为 為 在 于 於 的 位 叫 は が の を に で 은 는 이 가 의 هي هو في היא הוא है
    """.split()  # noqa: SIM905
)
"""They can't be an answer themselves."""
TURNING = frozenset(
    """
    not t cannot no never neither nor either or and but while whereas although though unlike except without instead
    rather than between near outside before after former formerly once if whether wrongly mistakenly
    pas ni ou et mais nicht kein keine oder und aber non não pero niet nie не нет или и но
    """.split()  # noqa: SIM905
)
"""After one of them, the object may be denied, or be one of several. The "t" is that of "isn't"."""
NUMBERS = frozenset(
    """
    zero two three four five six seven eight nine ten eleven twelve twenty dozen hundred thousand million billion
    """.split()  # noqa: SIM905
)


def words_of(text: str) -> set[str]:
    return {word.casefold() for word in WORD.findall(text)}
