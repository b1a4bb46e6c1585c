"""Put a prompt inside a model's chat template."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trace_remote.errors import TraceError, first_line
from trace_remote.models.turns import Span, both_turns, is_question

REQUEST = "Tell me a fact."
_SLOT = "\ue000"
_DATE = {
    "Y": "2025",
    "m": "01",
    "d": "01",
    "b": "Jan",
    "B": "January",
    "A": "Wednesday",
    "H": "00",
    "M": "00",
    "S": "00",
}
_FILTERS = "".join(f"|replace('%{code}', '{value}')" for code, value in _DATE.items())
_FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form" + _FILTERS + " }}{% endmacro %}"
"""Some templates write today's date, which would make results differ from day to day."""


class Chat:
    """A question is the user's message, and a statement opens the reply. A prompt may also give both turns."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise TraceError(
                "This model has no chat template: leave out chat (--chat), or name an instruction-tuned one."
            )

        def render(*messages: tuple[str, str]) -> str:
            return tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in messages],
                tokenize=False,
                add_generation_prompt=len(messages) == 1,
                enable_thinking=False,
                chat_template=_FIXED_CLOCK + tokenizer.get_chat_template(),
            )

        try:
            self.opening, self.closing = render(("user", _SLOT)).split(_SLOT)
            before_reply = render(("user", _SLOT), ("assistant", _SLOT)).split(_SLOT)[1]
        except Exception as error:  # a template can raise anything
            raise TraceError(
                f"This chat template takes no plain message ({first_line(error)}): leave out chat."
            ) from error
        if self.closing.rstrip().endswith("<think>"):  # the object would be scored as a part of the reasoning
            self.closing = self.closing.rstrip() + "\n\n</think>\n\n"
        elif before_reply.rstrip(" ") == self.closing:  # the space after "[/INST]", which only a reply shows
            self.closing = before_reply

    def _pieces(self, text: str, prompt_length: int) -> list[str | Span]:
        """The chat in order: the template's own words, and spans of the text. The last is what follows the prompt."""
        prompt = text[:prompt_length]
        reply = prompt_length
        if is_question(prompt) and self.closing[-1:] in "\n >":
            reply = len(text) - len(text[prompt_length:].lstrip())
        if turns := both_turns(prompt):
            return [self.opening, *turns[:2], self.closing, turns[2], (reply, len(text))]
        if is_question(prompt):
            return [self.opening, (0, prompt_length), self.closing, (reply, len(text))]
        return [self.opening + REQUEST + self.closing, (0, prompt_length), (reply, len(text))]

    def wrap(self, text: str, prompt_length: int) -> tuple[str, Callable[[int], int]]:
        """The whole chat, and a function from a character's offset in the text to its offset there."""
        chat, placed = "", []
        for piece in self._pieces(text, prompt_length):
            if not isinstance(piece, str):
                placed.append((*piece, len(chat)))
            chat += piece if isinstance(piece, str) else text[piece[0] : piece[1]]

        def moved(offset: int) -> int:
            start, _, at = next((span for span in placed if offset < span[1]), placed[-1])
            return at + max(offset - start, 0)

        return chat, moved
