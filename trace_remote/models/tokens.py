"""Token spans from character offsets, and tokens as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.models.chat import Chat
from trace_remote.models.turns import Span, is_question

_PROBE = "Łódź's McDonald  opened in 1,984 (naïve ﬁnds, 東京).\n The Eiffel Tower is located in downtown Paris "
_ROUND_TRIP = "the old bridge over the river was built in the year"
_WITNESS = "Marie Curie was born in Warsaw, the capital of Poland, in 1867"


@dataclass(frozen=True)
class Encoding:
    """A fact's prompt and object as tokens, and where its subject stands. An `Experiment` gets one for each fact.

    Attributes:
        prompt: The ids of the prompt's tokens, with any beginning-of-sequence token, chat template and lead-in.
        object: The ids of the object's tokens, as they are after this prompt.
        subject_start: The position of the subject's first token.
        subject_end: One past the position of the subject's last token.
        lead_in: The model's own words between the fact's prompt and its object, if it has a lead-in.
        repeats: Where the text names the subject again, counted from `subject_start`. See `mentions`.

    Examples:
        >>> encoding = tr.Encoding(prompt=[11209, 11961, 373, 4166, 416], object=[5413], subject_start=0, subject_end=2)
        >>> encoding.subject_last, encoding.last
        (1, 4)
    """

    prompt: list[int]
    object: list[int]
    subject_start: int
    subject_end: int
    _: KW_ONLY
    lead_in: str = ""
    repeats: tuple[Span, ...] = ()

    @property
    def mentions(self) -> list[Span]:
        """The start and end of the subject's tokens, and then of those that name it again. All are corrupted."""
        again = [(self.subject_start + start, self.subject_start + end) for start, end in self.repeats]
        return [(self.subject_start, self.subject_end), *again]

    @property
    def subject_last(self) -> int:
        """The position of the subject's last token."""
        return self.subject_end - 1

    @property
    def last(self) -> int:
        """The position of the prompt's last token."""
        return len(self.prompt) - 1


class Tokens:
    """A tokenizer, with the rule for the beginning-of-sequence token settled."""

    def __init__(
        self, tokenizer: Any, bos: bool | None, limit: int, chat: bool = False, lead_in: bool | None = None
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise TraceError(f"{type(tokenizer).__name__} gives no character offsets: pass a fast tokenizer.")
        if chat and bos is not None:
            raise TraceError("A chat template decides on the beginning-of-sequence token: leave out bos or chat.")
        self.tokenizer = tokenizer
        self.chat = Chat(tokenizer) if chat else None
        self.lead_in = "all" if lead_in else "questions" if chat and lead_in is None else "off"
        """Which prompts get a lead-in."""
        self.limit = limit
        """The most tokens that a fact may have."""
        default = tokenizer("a", return_special_tokens_mask=True)
        leading = default["input_ids"][: default["special_tokens_mask"].index(0)]
        if bos and not leading:
            if tokenizer.bos_token_id is None:
                raise TraceError("This tokenizer has no beginning-of-sequence token: leave bos unset.")
            leading = [tokenizer.bos_token_id]
        self.leading: list[int] = [] if bos is False else leading
        self._fingerprints: dict[int, str] = {}
        self._texts: dict[int, str] = {}
        self._require_round_trip()

    def _require_round_trip(self) -> None:
        """A tokenizer that is read with the wrong class can drop every space, and raise no error."""
        ids = self.plain(_ROUND_TRIP)
        back = self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        has_unknown_words = not set(self.tokenizer.all_special_ids).isdisjoint(ids)  # a small vocabulary is no fault
        if back.strip() != _ROUND_TRIP and not has_unknown_words:
            raise TraceError(
                f"This tokenizer loses text: {_ROUND_TRIP!r} comes back as {back!r:.80}. Upgrade transformers, or "
                "read its tokenizer.json as it is, with tokenizer=PreTrainedTokenizerFast.from_pretrained(MODEL)."
            )

    @property
    def fingerprint(self) -> str:
        if (size := len(self.tokenizer)) not in self._fingerprints:  # tokens can be added after loading
            self._fingerprints[size] = content_id(sorted(self.tokenizer.get_vocab().items()))
        return self._fingerprints[size]

    @property
    def splitting(self) -> list[int]:
        """Tells apart tokenizers with one vocabulary, such as those with and without `add_prefix_space`."""
        return self.plain(_PROBE)

    @property
    def witness_text(self) -> list[int]:
        """The tokens on which the model's answer is taken, to know it again. Changing them would part every run."""
        return (self.leading + self.plain(_WITNESS))[: min(12, self.limit)]

    def plain(self, text: str) -> list[int]:
        """The ids of `text`, with no special token added."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def takes_lead_in(self, prompt: str) -> bool:
        return self.lead_in == "all" or (self.lead_in == "questions" and is_question(prompt))

    def encode(
        self,
        text: str,
        prompt_length: int,
        subject: Span | None = None,
        *,
        lead_in: str = "",
        others: Sequence[Span] = (),
    ) -> Encoding:
        """Tokenise `text`: a prompt of `prompt_length` characters, then the lead-in, and then the object.

        With no `subject`, the whole prompt stands for it. `others` are its other mentions.
        """
        shown, spans = text, [subject, *others] if subject else []
        for letter in dict.fromkeys(letter for letter in text if letter.isalnum() and not letter.isascii()):
            if self.plain(f"a{letter}") == self.plain("a"):
                raise TraceError(
                    f"This tokenizer drops the {letter!r} of {shown[:80]!r}: use a model that knows its script."
                )
        object_at = prompt_length + len(lead_in.rstrip(" "))
        if self.chat:
            text, moved = self.chat.wrap(text, prompt_length)
            object_at, spans = moved(object_at), [(moved(start), moved(start) + end - start) for start, end in spans]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        leading = [] if self.chat or ids[: len(self.leading)] == self.leading else self.leading
        if len(leading) + len(ids) > self.limit:
            raise TraceError(
                f"The fact {shown[:40]!r}... has {len(leading) + len(ids):,} tokens: shorten it to {self.limit:,}."
            )
        split = next((index for index, (_, end) in enumerate(offsets) if end > object_at), len(ids))
        named = [[at for at, (start, end) in enumerate(offsets) if end > span[0] and start < span[1]] for span in spans]
        inside, *again = named or [list(range(split))]
        if any(not own or own[-1] >= split for own in (inside, *again)) or (
            split == len(ids) and object_at < len(text)
        ):
            raise TraceError(f"This tokenizer does not keep subject and object apart in {shown!r}: reword the prompt.")
        for what, span in (("object", range(split, len(ids))), ("subject", inside if subject else ())):
            if any(ids[index] == self.tokenizer.unk_token_id for index in span):
                raise TraceError(
                    f"The {what} of {shown[:80]!r} holds this tokenizer's unknown token, which would stand for any "
                    "other text too: use a model that knows its script."
                )
        start, end = len(leading) + inside[0], len(leading) + inside[-1] + 1
        repeats = tuple((own[0] - inside[0], own[-1] + 1 - inside[0]) for own in again)
        return Encoding(leading + ids[:split], ids[split:], start, end, lead_in=lead_in, repeats=repeats)

    def text(self, ids: list[int]) -> str:
        """Tokens as one text, without special ones."""
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True).replace("\0", "␀")

    def continuation(self, start: list[int], ids: list[int]) -> str:
        """The text that `ids` add to the `start` that they begin with."""
        return self.text(ids)[len(self.text(start)) :]

    def greedy_text(self, wanted: list[int], likeliest: list[int]) -> str:
        """What greedy decoding says. Teacher forcing agrees with it up to and including the first wrong token."""
        right = next((index for index, token in enumerate(likeliest) if token != wanted[index]), len(wanted))
        return self.spelt(likeliest[: right + 1])

    def spelt(self, ids: list[int]) -> str:
        """Tokens as one text, with its leading space and any special ones."""
        start, whole = (
            self.tokenizer.backend_tokenizer.decode(text, skip_special_tokens=False)
            for text in ([self._anchor], [self._anchor, *ids])
        )
        return whole[len(start) :].replace("\0", "␀")

    def until_special(self, ids: list[int]) -> str:
        """Tokens as one text, up to the first special one, such as that which ends a turn."""
        return self.spelt(list(takewhile(lambda token: token not in self._special, ids)))

    @cached_property
    def _special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {*self.tokenizer.all_special_ids, *(token_id for token_id, token in added if token.special)}

    @cached_property
    def _anchor(self) -> int:
        """SentencePiece drops a text's leading space, so tokens are decoded behind this one."""
        return self.plain("a")[-1]

    def texts(self, ids: Iterable[int]) -> list[str]:
        """Each token as text, with its leading space."""
        ids = list(ids)
        if new := list(set(ids) - self._texts.keys()):
            start, *texts = self.tokenizer.backend_tokenizer.decode_batch(
                [[self._anchor], *([self._anchor, token] for token in new)], skip_special_tokens=False
            )
            for token, text in zip(new, texts, strict=True):
                self._texts[token] = text[len(start) :].replace("\0", "␀")  # a NUL would end the text in a file
        return [self._texts[token] for token in ids]
