"""Lead-ins, both turns of a chat, and subjects that are named more than once."""

import copy
import re

import families
import numpy as np
import pytest
import torch
from agreement import NOISE, assert_restoration, close, own
from hypothesis import given
from hypothesis import strategies as st
from oracle import TracedFact

import trace_remote as tr
from trace_remote.engine.patching.cases import run_job
from trace_remote.experiments import lead_ins
from trace_remote.experiments.lead_in_rules import is_settled, lead_in_of
from trace_remote.experiments.mentions import mentions, with_subject
from trace_remote.models.tokens import Tokens
from trace_remote.models.turns import both_turns

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<s>a\n{% endif %}"  # fmt: skip # noqa: E501
CAPITALS = {"Qx": "Paris", "Qz": "Tokyo", "Qj": "Madrid"}
QUESTIONS = [tr.Fact("What is the capital of {}?", *pair) for pair in CAPITALS.items()]
STATEMENTS = [tr.Fact("{} is located in", *pair) for pair in CAPITALS.items()]
BOTH = "User: What is the capital of {}? Assistant: The capital of {} is"


def chat_of(subject):
    return f"<s>u\nWhat is the capital of {subject}?\n<s>a\nThe capital of {subject} is"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(families.tokenizer())
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def talker(tokenizer):
    """A tiny model that has learnt to say a few words before each capital. It takes the options of `load`."""
    texts = [f"{chat_of(subject)} {city}.<s>" for subject, city in CAPITALS.items()]
    texts += [f"{subject} is located in the city of {city}.<s>" for subject, city in CAPITALS.items()]
    rows = tokenizer(texts)["input_ids"]
    labels = torch.tensor([row + [-100] * (max(map(len, rows)) - len(row)) for row in rows])
    hf = families.build("llama")
    optimiser = torch.optim.Adam(hf.parameters(), 0.01)
    for _ in range(70):
        optimiser.zero_grad()
        hf(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimiser.step()
    return lambda **options: tr.load(hf, tokenizer=tokenizer, name="talker", **options)


@pytest.mark.parametrize(
    ("prompt", "subject", "lead_in", "answer"),
    [
        ("The capital of {} is", "France", " the city of ", "Paris"),
        ("The capital of {} is", "France", ", of course, ", "Paris"),
        ("Where is {}?", "St. Peter's", "\n\nSt. Peter's is in **", "Rome"),
        ("Where was {} born?", "Albert Einstein", "Einstein was born in the town of ", "Ulm"),
        ("Where is {}?", "Apollo 11", "It is on the ", "Moon"),
        ("{} was founded in", "Apple", " the year ", "1976"),
        ("What colour is a {}?", "banana", "The colour of a banana is typically ", "yellow"),
        ("{}的首都是哪里？", "法国", "法国的首都是", "巴黎"),
        ("Quelle est la capitale de la {} ?", "France", "La capitale de la France est ", "Paris"),
        ("Who makes the {}?", "Honda Civic", "The Honda Civic is made by ", "Honda"),
    ],
)
def test_these_words_are_a_lead_in(prompt, subject, lead_in, answer):
    assert lead_in_of(tr.Fact(prompt, subject, answer), f"{lead_in}{answer}. And {answer}") == (lead_in, "", "")


@pytest.mark.parametrize(
    ("answer", "said", "problem"),
    [
        ("Paris", " not Paris", "'not' may deny"),
        ("Paris", " what isn't Paris", "may deny"),
        ("Paris", " either here or Paris", "'either' may deny"),
        ("Paris", " a town near Paris", "'near' may deny"),
        ("Paris", " Rome, like Paris", "'Rome' comes first"),
        ("Paris", " a big city. Paris is", "a sentence ends"),
        ("Paris", "\n\nParis", "a sentence ends"),
        ("Paris", " the Parisian way", "not in it"),
        ("Paris", " the parisian city of Paris", "gives the object away"),
        ("Paris", " where dogs live, Paris", "names the subject in another form"),
        ("New York", " the new city of New York", "gives the object away"),
        ("11", " 12, like 11", "'12' comes first"),
        ("11", " twelve to 11", "'twelve' comes first"),
        ("100", " more than 100", "'than' may deny"),
        ("piano", " the violin with a piano", "'violin' comes first"),
        ("巴黎", "不是巴黎", "'不' comes first"),
        ("巴黎", "里昂的巴黎", "'里' comes first"),
        ("Paris", " ليست Paris", "comes first"),
    ],
)
def test_these_are_not(answer, said, problem):
    found = lead_in_of(tr.Fact("The answer for {} is", "dog", answer), said)
    assert found.text == "" and problem in found.problem


@given(
    st.lists(st.sampled_from(["the", "not", "St.", "Louis", "Louisville", "Paul", "city.", "\n", "Ohio"])), st.data()
)
def test_stopping_early_changes_no_lead_in(words, data):
    subject, answer = data.draw(st.sampled_from([("St. Paul", "Louis"), ("Ohio", "St. Louis"), ("Ohio", "Paul Louis")]))
    fact, said = tr.Fact("{} is in", subject, answer), " " + " ".join(words)
    start = said[: data.draw(st.integers(0, len(said)))]
    assert not is_settled(fact, start) or lead_in_of(fact, start).text == lead_in_of(fact, said).text


@pytest.mark.parametrize(
    ("prompt", "subject", "lead_in", "swapped"),
    [
        ("Where is {}?", "The Louvre", "It, the Louvre, is in ", "Where is A B?It, A B, is in "),
        ("Who is {}?", "Marie Curie", "Curie, or Marie, is ", "Who is A B?B, or A, is "),
        ("Which city is {} in?", "Sun City", "In the city of ", "Which city is A B in?In the city of "),
        ("User: {}? Assistant: India, not Indiana,", "India", "", "User: A B? Assistant: A B, not Indiana,"),
        ("France says that {} is in", "France", "", "France says that A B is in"),
    ],
)
def test_every_mention_is_found(prompt, subject, lead_in, swapped):
    fact = tr.Fact(prompt, subject, "x")
    other_prompt, other_lead_in, spans = with_subject(fact, lead_in, "A B")
    assert other_prompt + other_lead_in == swapped and bool(other_lead_in) == bool(lead_in)
    assert len(spans) == len(mentions(fact, lead_in)) and {swapped[slice(*span)] for span in spans} <= {"A B", "A", "B"}


@given(st.lists(st.sampled_from(["User:", "Assistant:", "it", "\n"]), max_size=5))
def test_only_both_turns_may_name_the_subject_twice(words):
    prompt = " ".join(["{}", *words, "{}"])
    if both_turns(prompt):
        assert len(mentions(tr.Fact(prompt, "Oslo", "Norway"))) == 2
    else:
        with pytest.raises(tr.TraceError, match="several"):
            tr.Fact(prompt, "Oslo", "Norway")


@pytest.mark.parametrize(
    ("prompt", "message", "reply"),
    [
        ("What is the capital of {}? Answer in one word.", "What is the capital of Spain? Answer in one word.", ""),
        ("Name the capital of {}.", "Name the capital of Spain.", ""),
        ("The patron of {} is St.", "Tell me a fact.", "The patron of Spain is St."),
        ("User: The capital of {}, please\nAssistant:", "The capital of Spain, please", ""),
        ("User: Name a capital. Assistant: That of {} is", "Name a capital.", "That of Spain is"),
        ("Be brief. User: And {}?\nAssistant: Spain has", "Be brief. And Spain?", "Spain has"),
    ],
)
def test_each_part_stands_in_its_turn(talker, tokenizer, prompt, message, reply):
    encoding = lead_ins.encode_with(talker(chat=True), tr.Fact(prompt, "Spain", "Madrid"))
    assert tokenizer.decode(encoding.prompt) == f"<s>u\n{message}\n<s>a\n{reply}"
    assert tokenizer.decode(encoding.object) == " " * bool(reply) + "Madrid"
    named = [tokenizer.decode(encoding.prompt[slice(*span)]) for span in encoding.mentions]
    assert named and [name.strip() for name in named] == ["Spain"] * (message + reply).count("Spain")


def test_a_template_keeps_one_space_before_the_lead_in(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content }}{% endfor %}"  # fmt: skip # noqa: E501
    encoding = Tokens(tokenizer, None, 100, chat=True).encode("Where? It is Rome", 6, lead_in=" It is ")
    assert [tokenizer.decode(ids) for ids in (encoding.prompt, encoding.object)] == ["[I] Where? [/I] It is", " Rome"]


def test_both_turns_from_a_file(tmp_path):
    (tmp_path / "facts.csv").write_text(f"prompt,subject,object\n{BOTH},Qx,Paris\n{BOTH.format('Qx', 'Qx')},Qx,Paris\n")
    (tmp_path / "pairs.csv").write_text("subject,object\nQx,Paris\n")
    facts = [*tr.read_facts(tmp_path / "facts.csv"), *tr.read_facts(tmp_path / "pairs.csv", template=BOTH)]
    assert set(facts) == {tr.Fact(BOTH, "Qx", "Paris")}


def test_a_lead_in_makes_the_fact_known_in_a_run_of_its_own(talker, tmp_path):
    with pytest.raises(tr.TraceError, match=r"knows 0.*--lead-in"):
        tr.known(talker(), STATEMENTS, store=tmp_path)
    wrong = tr.Fact("{} is located in", "Qx", "Tokyo")
    known = tr.known(talker(lead_in=True), [wrong, *STATEMENTS], None, store=tmp_path)
    assert known == STATEMENTS and known.lead_ins == dict.fromkeys(STATEMENTS, "the city of")
    assert re.fullmatch("the model says ' the city of.*', without the object", known.skipped[wrong])
    for choice, text in (("all", "Qx is located in the city of"), ("none", "Qx is located in")):
        stored = tr.open_store(tmp_path, lead_in=choice)["selection"].sel(prompt=STATEMENTS[0].id)
        assert "".join(stored.tokens.values[0]) == text


def test_questions_in_a_chat_get_one_unless_told_not_to(talker):
    assert tr.known(talker(chat=True), QUESTIONS, None).lead_ins[QUESTIONS[0]] == "The capital of Qx is"
    with pytest.raises(tr.TraceError, match=r"the prompt is a question.*--lead-in"):
        tr.known(talker(chat=True, lead_in=False), QUESTIONS)
    with pytest.raises(tr.TraceError, match=r"write tr.load\(..., lead_in="):
        tr.known(talker(), QUESTIONS, lead_in=True)


def test_the_models_own_answer_comes_after_its_lead_in(talker):
    assert tr.own_answer(talker(chat=True), QUESTIONS[1].prompt, "Qz") == QUESTIONS[1]
    assert tr.own_answer(talker(lead_in=True), "{} is located in", "Qj") == STATEMENTS[2]
    assert tr.own_answer(talker(), "{} is located in", "Qj").object == "the"


def places_of(tokenizer, subject):
    """The chat's tokens, and where the subject's two mentions start, found by searching them."""
    ids, name = tokenizer(chat_of(subject))["input_ids"], tokenizer(subject)["input_ids"]
    first, second = (at for at in range(len(ids)) if ids[at : at + len(name)] == name)
    return ids, first, second, len(name)


@pytest.mark.parametrize(("path", "prompt"), [("packed", QUESTIONS[0].prompt), ("plain", BOTH)])
def test_noise_covers_both_mentions(talker, tokenizer, path, prompt):
    model, fact = talker(chat=True, path=path), tr.Fact(prompt, "Qx", "Paris")
    oracle, (ids, first, second, size) = families.oracle_of("llama", model.hf), places_of(tokenizer, "Qx")
    once = oracle.fact(ids, tokenizer(" Paris")["input_ids"], (first, first + size), NOISE.std, NOISE.samples)
    between = torch.zeros(NOISE.samples, second - first - size, model.width)
    noise = torch.cat([once.noise, between, once.noise], 1)
    truth = TracedFact(oracle, ids, once.answer, (first, second + size), noise)
    result = own(tr.restore(model, fact, window=2, noise=NOISE), fact)
    assert_restoration(result, truth, 2)
    assert not np.isclose(result.p_corrupted, once.p()[1:].mean(), rtol=0.01)

    case = tr.Severing(NOISE).plan(
        model, fact, *tr.Severing().encodings(model, {"": fact}).values(), {"noise_std": 0.7}
    )
    budget = {"base": 1, "block": 40, "head": 40, "row": 8, "narrow_below": 1.0, "narrow_attention": True}
    close(model.call(run_job, model.layout, budget, path, [case])[0]["p"][1], truth.p()[1:].mean())


@pytest.mark.parametrize(("path", "prompt"), [("plain", QUESTIONS[0].prompt), ("packed", BOTH)])
def test_a_swap_covers_both_mentions(talker, tokenizer, path, prompt):
    model = talker(chat=True, path=path)
    fact, other = (tr.Fact(prompt.replace("Qx", "{}"), name, CAPITALS[name]) for name in ("Qx", "Qz"))
    oracle, answer = families.oracle_of("llama", model.hf), tokenizer(" Paris")["input_ids"]
    clean, swapped = (oracle.fact(places_of(tokenizer, name)[0], answer, (0, 0), samples=0) for name in ("Qx", "Qz"))
    seen = {}
    clean.p([("hidden", 1, lambda states: seen.update(states=states.clone()))])

    def restored(at):
        return swapped.p([("hidden", 1, lambda states: states[:, at].copy_(seen["states"][:, at]))])[0]

    result = own(tr.restore(model, fact, corruption=tr.Swap([fact, other], samples=1)), fact)
    close(result.p_corrupted, swapped.p()[0])
    close(result.p_restored.sel(module="hidden", layer=1), [restored(at) for at in range(len(clean.prompt))])


def test_cutting_the_edge_to_the_subject_cuts_both_mentions(talker, tokenizer):
    model, (_, first, second, size) = talker(chat=True), places_of(tokenizer, "Qx")
    both = tr.Patch(
        "attn", 1, "last", "zero", attending_to=[at + more for at in (first, second) for more in range(size)]
    )
    found = tr.knockout_edges(model, QUESTIONS[0], window=1).p_edge_cut.sel(edge="subject", layer=1)
    np.testing.assert_allclose(found.item(), tr.patch(model, QUESTIONS[0], {"cut": both}).p_patched.item(), rtol=1e-5)


def test_the_bos_variation_moves_every_mention(talker):
    fact = tr.Fact(BOTH, "Qx", "Paris")
    varied = tr.run(talker(), tr.variations(QUESTIONS, NOISE)[2], fact).score_corrupted.sel(score="probability")
    close(varied, tr.sever(talker(bos=True), fact, noise=NOISE).p_corrupted)


def test_a_run_keeps_to_its_lead_ins(talker, tmp_path, monkeypatch):
    tr.known(talker(lead_in=True), STATEMENTS, None, store=tmp_path)
    monkeypatch.setattr(lead_ins, "greedy_texts", None)
    done = tr.study(talker(lead_in=True), STATEMENTS, 2, tmp_path, experiments=[tr.Severing(NOISE)])
    assert all("".join(tokens).endswith("the city of") for tokens in done.results["severing"].tokens.values[0])
    assert len(done.facts.lead_ins) == 2


def test_results_with_no_witness_are_rechecked_with_their_lead_ins(talker, tmp_path):
    tr.sever(talker(lead_in=True), STATEMENTS, noise=NOISE, store=tmp_path)
    next(tmp_path.rglob("witness.json")).unlink()
    tr.sever(talker(lead_in=True), STATEMENTS, noise=NOISE, store=tmp_path)
    assert len(tr.open_store(tmp_path).runs) == 1


def test_an_edited_model_has_lead_ins_of_its_own(talker):
    model = talker(lead_in=True)
    before = lead_ins.lead_ins(model, {"": STATEMENTS[0]})
    with model.changed({model.layout["mlp_projection"][3]: (torch.eye(32, 48) * 1000,)}):
        assert not lead_ins.lead_ins(model, {"": STATEMENTS[0]})[""].text
    assert lead_ins.lead_ins(model, {"": STATEMENTS[0]}) == before and before[""].text


@pytest.mark.parametrize(("stored", "runs"), [(STATEMENTS, 1), (QUESTIONS, 2)])
def test_a_chat_run_from_before_lead_ins_resumes_unless_it_holds_questions(talker, tmp_path, monkeypatch, stored, runs):
    earlier = talker(chat=True, lead_in=False)
    identity = {name: value for name, value in earlier.identity().items() if name != "lead_in"}
    monkeypatch.setattr(earlier, "identity", lambda: identity)
    tr.sever(earlier, stored, noise=NOISE, store=tmp_path)
    for _ in range(2):
        found = tr.sever(talker(chat=True), QUESTIONS, noise=NOISE, store=tmp_path)
        assert (found.p_clean > 0.5).all() and len(tr.open_store(tmp_path).runs) == runs
    tr.sever(talker(chat=True, lead_in=False), QUESTIONS, noise=NOISE, store=tmp_path)
    assert len(tr.open_store(tmp_path).runs) == runs + 1


def test_an_evaluation_takes_prompts_as_written_and_says_so(talker, tmp_path, caplog):
    request = tr.EditRequest("{} is located in", "Qx", "Paris")
    led, plain = (tr.evaluate(talker(lead_in=on), request, generate=False, store=tmp_path) for on in (True, False))
    assert plain.identical(led) and caplog.text.count("use no lead-in") == 1
    tr.known(talker(lead_in=True), STATEMENTS, None, store=tmp_path)
    assert set(tr.open_store(tmp_path, lead_in="all")) == {"evaluation", "selection"}


def test_an_instruction_tuned_model_knows_what_it_answers_in_a_sentence(trained):
    model = tr.load(trained(SMOL).hf, tokenizer=trained(SMOL).tokenizer, chat=True)
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    facts = [tr.Fact("What is the capital of {}?", *pair) for pair in capitals.items()]
    assert tr.known(model, facts, None).lead_ins == {fact: f"The capital of {fact.subject} is" for fact in facts}
