"""Free text from a model, with or without an edit."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from trace_remote.api.arguments import public
from trace_remote.data.fact import Fact
from trace_remote.errors import TraceError
from trace_remote.experiments.continuations import continuations
from trace_remote.progress import Progress, no_progress
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.editing.edit import Edit
    from trace_remote.models.model import Model


@public
def generate(
    model: Model,
    prompts: str | Fact | Iterable[str | Fact],
    *,
    tokens: int = 20,
    top_k: int = 1,
    seed: int = 0,
    edit: Edit | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Let the model continue prompts. Decoding is greedy unless you give `top_k`.

    A model that was loaded with `chat=True` gets each prompt in its chat template, just as for tracing and editing.

    Args:
        model: The model, from `load`, with any edits that are applied.
        prompts: A text or a list of texts. A `Fact` or an `EditRequest` stands for its prompt.
        tokens: The most tokens to write after each prompt. A text is shorter if the model ends it, or ends its turn.
        top_k: Draw each token from this many of the likeliest, by their probabilities. 1 is greedy decoding.
        seed: The seed of those draws. A prompt gets the same draws with and without an edit, and whatever the other
            prompts are. Repeat a prompt in the list to get several samples of it.
        edit: An edit to apply for this call, or the path of its file.
        progress: True for progress bars, which a notebook shows by default; or a function of (name, done, total).

    Returns:
        A list with one continuation for each prompt. A continuation has any leading space, and not the prompt.

    Examples:
        >>> tr.generate(model, "The Louvre is located in the city of", tokens=1)
        [' Paris']
    """
    require_count("The number of tokens", tokens, 10**6)
    require_count("top_k", top_k, 10**7)
    require_count("The seed", seed, 2**32 - 1, least=0)
    listed = prompts if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes) else [prompts]
    texts = [_text(prompt) for prompt in listed]
    with model.steady(), edit.applied(model) if edit else nullcontext():
        return continuations(model, texts, int(tokens), int(top_k), int(seed), progress)


def _text(prompt: Any) -> str:
    text = prompt.prompt if isinstance(prompt, Fact) else prompt
    if not isinstance(text, str) or not text.strip():
        raise TraceError(f"A prompt is {prompt!r:.60}: give some text for the model to continue.")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise TraceError(f"The prompt {text!r:.60} has bytes that are not text: write it in UTF-8.")
    return text
