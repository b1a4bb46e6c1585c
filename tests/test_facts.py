"""Facts: their spans in text and in tokens, and the files that they come from."""

import json

import families
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.models.tokens import Tokens

TOKENIZERS = [("byte_level", False), ("sentencepiece", False), ("sentencepiece", True)]
EXPECTED = [
    tr.Fact("{} is in", "Łódź", "Poland", "country"),
    tr.Fact("{}, a novel by", "1984", "George Orwell", "author"),
    tr.Fact("{} is the code of", "NA", "Namibia", "code"),
]
CSV = 'prompt,subject,object,relation\n{} is in,Łódź,Poland,country\n"{}, a novel by",1984,George Orwell,author\n{} is the code of,NA,Namibia,code\n'  # fmt: skip # noqa: E501
RECORDS = [
    {"prompt": fact.prompt, "subject": fact.subject, "object": fact.object, "relation": fact.relation}
    for fact in EXPECTED
]


def pieces(tokenizer, fact, bos=None):
    """The decoded subject, prompt and object."""
    encoding = Tokens(tokenizer, bos, 1024).encode(fact.text, len(fact.prompt), fact.subject_span)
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
    subject, prompt, answer = pieces(families.tokenizer(bos=adds_bos), EXPECTED[0], bos)
    assert prompt.count("<s>") == (adds_bos if bos is None else bos)
    assert "<s>" not in subject + answer
    typed = tr.Fact("<s>{} is in", "Łódź", "Poland")
    assert pieces(families.tokenizer(bos=adds_bos), typed, bos)[1].count("<s>") == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("is in", "is\xa0in").replace("ó", "o\u0301")),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        (
            "a.csv",
            "My facts\n\n" + CSV.replace("prompt,subject", " Prompt , SUBJECT").replace("country\n", "country\n,,,\n"),
        ),
        ("a.csv", CSV.replace(",", ";").replace("}; ", "}, ")),
        ("a.tsv", CSV.replace(",", "\t").replace("}\t ", "}, ")),
        ("a.json", json.dumps(RECORDS).replace('"1984"', "1984")),
        ("a.jsonl", "\ufeff" + "\n\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert tr.read_facts(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.replace("Namibia", "").encode(), r"a.csv, line 4: It has no object"),
        ("a.csv", CSV.replace('"', "").encode(), r"line 3, has more cells"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"a,b,c\n1,2,3\n", "no header"),
        ("a.json", b'[{"prompt": "A is", "subject": "B", "object": "c"}]', "record 1: The subject 'B'"),
        ("a.json", b"[1]", "not a record"),
        ("a.json", b"[]", "holds no facts"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"prompt": "A is", "subject": "A", "object": "c"}\n{oops', "line 2, is not valid JSON"),
        ("a.pkl", b"", "format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_row(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tr.TraceError, match=cause):
        tr.read_facts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "count", "index", "text"),
    [
        ("known_1000.json", 1209, 0, "Vinson Massif is located in the continent of Antarctica"),
        ("counterfact.json", 1691, 0, "Ferrari F40, developed by Ferrari"),
        ("formats/easyedit_counterfact.json", 40, 0, "BBC One, by BBC"),
        ("formats/knowedit_zsre.json", 40, 0, "Which family does Epaspidoceras belong to? Aspidoceratidae"),
        ("formats/mend_zsre.json", 40, 0, "What is the product made by UniFirst? uniform"),
        ("formats/relations_country_capital_city.json", 24, 3, "The capital city of Brazil is Brasília"),
    ],
)
def test_public_sets_need_no_options(shared, name, count, index, text):
    facts = tr.read_facts(shared / "data" / name)
    assert (len(facts), facts[index].text) == (count, text)


def test_every_bundled_subject_has_a_paragraph():
    facts = tr.read_facts("builtin")
    assert len({fact.id for fact in facts}) == 300
    assert all(tr.read_corpus("builtin").about(fact.subject for fact in facts).values())


def test_a_corpus_gives_the_best_paragraphs_that_hold_the_subject(tmp_path):
    rows = [{"text": "Indiana has corn."}, {"title": "India", "text": "A country."}, {"text": "St . Louis , Missouri"}]
    rows += [{"text": "Rome " + "filler " * length} for length in range(1500, 0, -1)] + [{"text": "我爱东京的秋天"}]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = tr.read_corpus(tmp_path / "c.jsonl").about(["India", "St. Louis", "Rome", "Peru", "东京"])
    assert [found[name] for name in ("India", "St. Louis", "Peru")] == [["A country."], ["St . Louis , Missouri"], []]
    assert [text.count("filler") for text in found["Rome"]] == list(range(1, 101))
    assert len(found["东京"]) == 1
