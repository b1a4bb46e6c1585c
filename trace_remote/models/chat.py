"""Put a prompt inside a model's chat template."""

from __future__ import annotations

from typing import Any

from trace_remote.errors import TraceError, first_line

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
    """A question is the user's message, and its object opens the reply. Any other prompt opens the reply itself."""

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

    def wrap(self, prompt: str, answer: str) -> tuple[str, str, str]:
        """What stands before the prompt, what follows it, and the answer as it is then written."""
        if prompt.rstrip().endswith(("?", "？", "؟")):
            return self.opening, self.closing, answer.lstrip() if self.closing[-1:] in "\n >" else answer
        return self.opening + REQUEST + self.closing, "", answer
