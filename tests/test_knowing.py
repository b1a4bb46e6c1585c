"""A fact is known only if it is recalled."""

import copy

import families
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.experiments.answers import _runs_on
from trace_remote.models.tokens import Tokens

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS = tr.Fact("{} was developed by", "Windows XP", "Microsoft")


def test_a_copied_object_is_not_recalled(trained, tmp_path, capsys):
    invented = tr.Fact("{} is produced by", "Honda Blorptex", "Honda")
    known = tr.known(trained(), [invented, WINDOWS], store=tmp_path)
    assert known == [WINDOWS] and "stands in the prompt" in known.skipped[invented]
    assert tr.known(trained(), [invented, WINDOWS], keep_copies=True, store=tmp_path) == [invented, WINDOWS]


def test_too_few_known_facts_come_with_their_reasons_and_remedies(trained):
    facts = [tr.Fact("The capital of {} is", "France", answer) for answer in ("Paris", "Lyon")]
    facts += [tr.Fact("{} is produced by", "Honda Blorptex", "Honda"), tr.Fact(WINDOWS.prompt, "Windows XP", "Apple")]
    with pytest.raises(tr.TraceError) as error:
        tr.known(trained(), facts)
    first, *others = str(error.value).split(" In ")[1:]
    assert first.startswith("2, the model first says") and "end the prompt just before the object" in first
    assert "--keep-copies" in others[0] and "larger model" in others[1]


def test_any_listed_answer_counts_whatever_the_store_has_seen(trained, tmp_path):
    plain = tr.Fact(WINDOWS.prompt, WINDOWS.subject, "MSFT")
    with pytest.raises(tr.TraceError, match="knows 0"):
        tr.known(trained(), plain, store=tmp_path)
    listed = tr.Fact(WINDOWS.prompt, WINDOWS.subject, "MSFT", aliases=["Redmond", "Microsoft"])
    for _ in range(2):
        known = tr.known(trained(), [listed, WINDOWS], store=tmp_path)
        assert (known, known.skipped, known.stored["selection"].sizes["prompt"]) == ([WINDOWS], {}, 1)


@pytest.mark.parametrize(
    ("prompt", "subject", "whole", "part"),
    [("The atomic number of {} is", "sodium", "11", "1"), ("The value of {} is approximately", "pi", None, "3")],
)
def test_an_object_must_end_where_the_number_ends(trained, prompt, subject, whole, part):
    facts = [tr.Fact(prompt, subject, answer) for answer in (part, whole) if answer]
    known = tr.known(trained(SMOL), [*facts, WINDOWS], None)
    assert known == [*facts[1:], WINDOWS] and "goes on past the object" in known.skipped[facts[0]]
    assert tr.own_answer(trained(SMOL), prompt, subject).object.startswith(whole or "3.14")


@given(st.sampled_from(["Paris", "3", "東京", "서울", "D.C."]), st.sampled_from([" is", ".", ", a", "\n", "'s", "-"]))
def test_a_space_or_a_mark_ends_a_word(answer, rest):
    assert not _runs_on(answer, rest)


@pytest.mark.parametrize(
    "name", ["C|++", "C|#", "Guinea|-Bissau", "O|'Neill", "AT|&T", "U|.S.", "10|:30", "十|一", "3.|1"]
)
def test_a_mark_inside_a_name_ends_no_word(name):
    assert _runs_on(*name.split("|"))


def test_letters_and_digits_go_on_only_in_scripts_with_spaces():
    assert all(_runs_on(*pair) for pair in [("Paris", "ian"), ("1", "1"), ("3", ".5"), ("1", ",0"), ("Bras", "ília")])
    assert not any(_runs_on(*pair) for pair in [("東京", "です"), ("서울", "은"), ("1984", ". I"), ("Paris", "-based")])


def test_an_object_of_unknown_tokens_is_skipped():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = tr.load(families.build("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    fact = tr.Fact("The capital of {} is", "Japan", "東京")
    for call in (tr.known, tr.sever):
        with pytest.raises(tr.TraceError, match="unknown token"):
            call(model, fact)


@pytest.mark.parametrize(
    ("reply", "prompt", "ending"),
    [
        (" {{ m.content }}", "", "[/INST] Rome"),
        ("{{ m.content }}", "<think>\n", "[/INST]<think>\n\n</think>\n\nRome"),
    ],
)
def test_the_object_stands_where_the_template_would_put_a_reply(reply, prompt, ending):
    tokenizer = copy.deepcopy(families.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}" + reply
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )  # fmt: skip
    encoding = Tokens(tokenizer, None, 100, chat=True).encode("Where is it? Rome", 12)
    assert tokenizer.decode(encoding.prompt + encoding.object).endswith(ending)
    assert tokenizer.decode(encoding.object).strip() == "Rome"


def test_the_command_keeps_copies_when_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "facts.csv").write_text("subject,object\nHonda Blorptex,Honda\n")
    command = ["knockout", "openai-community/gpt2", "--facts", "facts.csv", "--template", "{} is produced by"]
    assert main(command) == 1
    assert "--keep-copies" in capsys.readouterr().err
    assert main([*command, "--keep-copies"]) == 0


def test_an_alias_counts_as_the_object_in_every_wording(tiny):
    fact = tr.Fact("{} is in", "Boston", "United States", paraphrases=["{} lies in"], aliases=["America"])
    results = tr.consistency(tiny, fact)
    results.answers.values[0, 0] = [" the United States.", " America, and"]
    scores = tr.analysis.consistency_scores(results)
    assert (scores.consistency.item(), scores.accuracy.item()) == (100, 100)


def test_unknown_facts_are_kept_when_asked_and_the_store_says_which(tiny, tiny_facts, tmp_path, caplog):
    wrong = tr.Fact(tiny_facts[0].prompt, tiny_facts[0].subject, "nowhere at all")
    too_long = tr.Fact("{} is" + " very" * 3000, "Oslo", "cold")
    facts = [wrong, too_long, *tiny_facts]
    kept = tr.known(tiny, facts, n=2, keep_unknown=True, store=tmp_path)
    assert (kept, list(kept.unknown), list(kept.skipped)) == ([wrong, tiny_facts[0]], [wrong], [too_long])
    assert "does not know 1 of the 2 facts" in caplog.text
    assert kept.stored["selection"].skipped.sel(prompt=wrong.id).item().startswith("the model says")
    assert tr.known(tiny, facts, n=2, store=tmp_path) == tiny_facts[:2]
    shared = tr.known_to_all([tiny, tiny], facts, n=2, keep_unknown=True, store=tmp_path)
    assert (shared, list(shared.unknown)) == (kept, [wrong]) and "1 of the 2 facts that are kept" in caplog.text
