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
        try:
            turn = tokenizer.apply_chat_template(
                [{"role": "user", "content": _SLOT}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                chat_template=_FIXED_CLOCK + tokenizer.get_chat_template(),
            )
            self.opening, self.closing = turn.split(_SLOT)
        except Exception as error:  # a template can raise anything
            raise TraceError(
                f"This chat template takes no plain message ({first_line(error)}): leave out chat."
            ) from error

    def wrap(self, prompt: str, answer: str) -> tuple[str, str, str]:
        """What stands before the prompt, what follows it, and the answer as it is then written."""
        if prompt.rstrip().endswith(("?", "？", "؟")):
            return self.opening, self.closing, answer.lstrip() if self.closing[-1:] in "\n >" else answer
        return self.opening + REQUEST + self.closing, "", answer
