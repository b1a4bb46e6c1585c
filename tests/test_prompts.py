"""Masks, slots and the slips of a fact that is built by hand."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr

MASKS = ["[Y]", "[MASK]", "<mask>", "<extra_id_0>", "_X_", "____", "{object}"]
word = st.text("abcé", min_size=1, max_size=5)


@settings(max_examples=60)
@given(
    before=st.lists(word, max_size=2),
    after=st.lists(word, max_size=2),
    slot=st.sampled_from(["{}", "[X]", "Oslo"]),
    mask=st.sampled_from(MASKS),
    end=st.sampled_from(["", ".", " .", "。", "?"]),
)
def test_the_prompt_ends_before_its_mask(before, after, slot, mask, end):
    plain = tr.Fact(" ".join([*before, "{}", *after]), "Oslo", "Norway")
    masked = tr.Fact(" ".join([*before, slot, *after, mask + end]), "Oslo", "Norway")
    assert masked == plain == replace(masked)
    assert masked.id == plain.id


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("[Y] is home to [X] .", "before the subject"),
        ("The land of <mask> holds Oslo.", "before the subject"),
        ("[X] has [Y] as its country .", "would not see 'as its country .'"),
        ("Oslo is in [MASK] [MASK].", "several masks"),
        ("[X] est dans l'[Y].", "middle of a word"),
    ],
)
def test_a_mask_that_is_not_last_is_refused(prompt, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.Fact(prompt, "Oslo", "Norway")
    with pytest.raises(tr.TraceError, match=cause):
        tr.Fact("{} is in", "Oslo", "Norway", paraphrases=[prompt])


def test_what_only_looks_like_a_mask_stays():
    assert tr.Fact("{} is in ____. Answer:", "Oslo", "Norway").prompt == "Oslo is in ____. Answer:"
    assert tr.Fact("The token {} is from", "[MASK]", "BERT").prompt == "The token [MASK] is from"
    assert tr.Fact("[X] is owned by [Y]", "X", "Musk", paraphrases="[X] is of [Y].").paraphrases == ("X is of",)


def test_the_subject_takes_the_prompts_spelling():
    assert tr.Fact("EBay is based in", "eBay", "San Jose") == tr.Fact("{} is based in", "EBay", "San Jose")
    assert tr.Fact("An apple from Apple is", "Apple", "red").subject_at == 14
    for prompt, subject in (("Tell us where it is:", "US"), ("A turkey or a TURKEY is", "Turkey")):
        with pytest.raises(tr.TraceError, match=r"Write \{\} in its place"):
            tr.Fact(prompt, subject, "x")


def test_numbers_and_lists_as_answers():
    for year in (1976, 1976.0, np.int64(1976), ["1976"]):
        assert tr.Fact("{} was founded in", "Apple", year) == tr.Fact("{} was founded in", "Apple", "1976")
    fact = tr.Fact("{} is in", "Ohio", ["America", "the USA"], aliases=["America", "the US"])
    assert (fact.object, fact.aliases) == ("America", ("the USA", "the US"))
    assert fact.id == tr.Fact("{} is in", "Ohio", "America").id
    request = tr.EditRequest("{} has", "A cat", 5, old=4, neighbours={"A hen has": 2})
    assert (request.object, request.old, request.neighbours) == ("5", "4", (("A hen has", "2"),))


@pytest.mark.parametrize("old", ["<|endoftext|>", "</s>", None, float("nan")])
def test_a_placeholder_is_no_old_object(old):
    assert tr.EditRequest("{} is in", "Oslo", "Peru", old=old) == tr.EditRequest("{} is in", "Oslo", "Peru")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"object": ["Peru", "Chile"]}, "write 'Peru'"),
        ({"object": True}, "give it as text"),
        ({"old": ["Norway", "Norge"]}, "write 'Norway'"),
        ({"neighbours": ["Bergen is in"]}, "give the old object"),
        ({"neighbours": [{"prompt": "Bergen is in", "answer": "Norway"}]}, r"write neighbours=\[\(prompt, answer\)"),
    ],
)
def test_other_slips_say_what_to_write(options, remedy):
    with pytest.raises(tr.TraceError, match=remedy):
        tr.EditRequest(**{"prompt": "{} is in", "subject": "Oslo", "object": "Peru"} | options)
