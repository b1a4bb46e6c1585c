"""Facts: their spans in text and in tokens."""

import copy

import families
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.models.tokens import Tokens

TOKENIZERS = [("byte_level", False), ("sentencepiece", False), ("sentencepiece", True)]


def pieces(tokenizer, fact, bos=None, chat=False):
    """The decoded subject, prompt and object."""
    encoding = Tokens(tokenizer, bos, 1024, chat).encode(fact.text, len(fact.prompt), fact.subject_span)
    subject = encoding.prompt[encoding.subject_start : encoding.subject_end]
    return [tokenizer.decode(ids) for ids in (subject, encoding.prompt, encoding.object)]


@pytest.mark.parametrize(
    ("prompt", "subject", "at"),
    [
        ("Indiana is far from India, whose capital is", "India", 20),
        ("Paris Hilton was born far from {}, in", "Paris", 31),
        ("The set {x} holds", "{x}", 8),
        ("The set {} holds", "{}", 8),
        ("{a} and {} are", "{b}", 8),
        ("我爱东京的", "东京", 2),
        ("서울은", "서울", 0),
    ],
)
def test_the_subject_is_found(prompt, subject, at):
    fact = tr.Fact(prompt, subject, "x")
    assert fact.subject_span == (at, at + len(subject))
    assert fact.prompt[at : at + len(subject)] == subject


@pytest.mark.parametrize(
    ("prompt", "subject", "answer", "cause"),
    [
        ("Paris Hilton was born far from Paris, in", "Paris", "x", "ambiguous"),
        ("Indiana is in", "India", "x", "not a whole word"),
        ("{} and {} are", "India", "x", "several"),
        ("{} is", "India", " ", "object"),
        ("{} is", None, "x", "subject"),
    ],
)
def test_a_bad_fact_is_refused(prompt, subject, answer, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.Fact(prompt, subject, answer)


def test_spacing_is_that_of_natural_text():
    assert tr.Fact("{} is in ", " Italy", " Rome") == tr.Fact("Italy is in", "Italy", "Rome")
    assert tr.Fact("{}的首都是", "中国", "北京").text == "中国的首都是北京"
    assert tr.Fact("{} is in Ile-de-", "Paris", "France").text == "Paris is in Ile-de-France"
    assert tr.Fact('{} wrote "', "Orwell", "Animal").text == 'Orwell wrote "Animal'
    assert tr.Fact('{} wrote "1984"', "Orwell", "in").text == 'Orwell wrote "1984" in'


def test_ids_follow_content_alone():
    assert tr.Fact("{} is in", "Rome", "Italy", source="a").id == tr.Fact("Rome is in", "Rome", "Italy").id
    assert len({tr.Fact(prompt, "A", answer).id for prompt in ("{} or A", "A or {}") for answer in "xy"}) == 4


@pytest.mark.parametrize("subject", ["Łódź", "Antonín Dvořák", "東京"])
def test_spans_cover_every_byte_piece(subject, trained):
    for template in ("{} is located in", "The city of {} is in"):
        fact = tr.Fact(template, subject, "South Korea")
        assert [text.strip() for text in pieces(trained().tokenizer, fact)] == [subject, fact.prompt, "South Korea"]


words = st.text(
    st.characters(exclude_categories=["Cs", "Cc", "Zs", "Zl", "Zp"], exclude_characters="{}▁"), min_size=1, max_size=8
)


@pytest.mark.parametrize(("kind", "bos"), TOKENIZERS)
@given(before=st.lists(words, max_size=2), subject=words, after=st.lists(words, max_size=2), answer=words)
def test_spans_in_any_text(kind, bos, before, subject, after, answer):
    fact = tr.Fact(" ".join([*before, "{}", *after]), subject, answer)
    assume(fact.text == f"{fact.prompt} {fact.object}" and "<s>" not in fact.text)
    found_subject, prompt, found_object = pieces(families.tokenizer(kind, bos), fact)
    assert (found_subject.strip(), found_object.strip()) == (subject, answer)
    assert prompt.removeprefix("<s> " if bos else "") == fact.prompt


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("bos", [None, False, True])
def test_there_is_at_most_one_bos(adds_bos, bos):
    subject, prompt, answer = pieces(families.tokenizer(bos=adds_bos), tr.Fact("{} is in", "Łódź", "Poland"), bos)
    assert prompt.count("<s>") == (adds_bos if bos is None else bos)
    assert "<s>" not in subject + answer
    typed = tr.Fact("<s>{} is in", "Łódź", "Poland")
    assert pieces(families.tokenizer(bos=adds_bos), typed, bos)[1].count("<s>") == 1


TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }} {{ strftime_now('%Y') }}] {{ m.content | trim }}\n{% endfor %}[reply]{{ '\n' }}"  # fmt: skip # noqa: E501


@pytest.mark.parametrize(("kind", "bos"), TOKENIZERS)
@given(before=st.lists(words, max_size=1), subject=words, answer=words, end=st.sampled_from(["is", "is?"]))
def test_spans_inside_a_chat_template(kind, bos, before, subject, answer, end):
    tokenizer = copy.copy(families.tokenizer(kind, bos))
    tokenizer.chat_template = TEMPLATE
    fact = tr.Fact(" ".join([*before, "{}", end]), subject, answer)
    assume("<s>" not in fact.text and "?" not in answer)
    found_subject, prompt, found_object = pieces(tokenizer, fact, chat=True)
    assert (found_subject.strip(), found_object.strip()) == (subject, answer)
    assert prompt.count("<s>") == 1
    turns = f"{fact.prompt}\n[reply]\n" if end == "is?" else f"Tell me a fact.\n[reply]\n{fact.prompt}"
    assert prompt.endswith(f"[user 2025] {turns}")


def test_an_instruction_tuned_model_is_traced_in_its_template(trained, tmp_path):
    plain = trained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chatting = tr.load(plain.hf, tokenizer=plain.tokenizer, name=plain.name, chat=True)
    question = tr.Fact("What is the capital of {}?", "France", "The capital of France is Paris")
    facts = [question, tr.Fact("The capital of {} is", "Japan", "Tokyo")]
    assert tr.known(chatting, facts, None, store=tmp_path) == facts
    found = tr.knockout(chatting, question, top=1).isel(model=0, prompt=0)
    turn = [{"role": "user", "content": question.prompt}]
    assert "".join(found.tokens.values) == plain.tokenizer.apply_chat_template(
        turn, tokenize=False, add_generation_prompt=True
    )
    assert list(found.tokens.values[int(found.subject_start) : int(found.subject_end)]) == [" France"]
    tr.known(plain, facts, None, store=tmp_path)
    assert len(tr.open_store(tmp_path).runs) == 2
    with pytest.raises(tr.TraceError, match="no chat template"):
        tr.load(families.build("llama"), tokenizer=families.tokenizer(), chat=True)
