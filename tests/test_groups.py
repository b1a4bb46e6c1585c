"""Groups of facts in the place of models, on a model that holds some facts in an MLP and the others in attention."""

import json
from argparse import Namespace

import known_answers
import numpy as np
import pytest
from known_answers import OBJECTS, SUBJECTS

import trace_remote as tr
from trace_remote.cli import inputs, main

HELD = {"mlp": list(range(6)), "attn": list(range(6, 12))}
TEMPLATES = ["{} likes the", "{} owns the the"]
ROWS = [
    {"template": template, "subject": SUBJECTS[index], "object": OBJECTS[index], "relation": f"in {module}"}
    for template in TEMPLATES
    for module, indices in HELD.items()
    for index in indices
]
FACTS = tr.read_facts(ROWS)
SWAP = {"corruption": tr.Swap(FACTS, samples=2)}
"""Noise would make the other module write wrong answers, and severing would count that as its part."""
grouped = tr.analysis.grouped


def mixed():
    hf, tokenizer = known_answers.build("mlp", 12)
    early, other = hf.model.layers[1], known_answers.build("attn", 12)[0].model.layers[1]
    early.self_attn.load_state_dict(other.self_attn.state_dict())
    early.mlp.down_proj.weight[:, HELD["attn"]] = early.self_attn.o_proj.weight[:, HELD["mlp"]] = 0
    return hf, tokenizer


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    hf, tokenizer = mixed()
    experiments = [tr.Controls(**SWAP), tr.Restoration("subject_last", **SWAP), tr.Severing(**SWAP)]
    model, folder = tr.load(hf, tokenizer=tokenizer, name="mixed"), tmp_path_factory.mktemp("store")
    done = tr.study(model, FACTS, None, folder, experiments=experiments)
    assert done.facts == FACTS
    return done.results


@pytest.fixture(scope="module")
def severing(store):
    return store["severing"].compute()


def members(results):
    """By label, the texts of the facts that it has."""
    has = results.n_tokens.notnull()
    texts = results.text.broadcast_like(has).where(has)
    return {label: set(texts.sel(model=label).dropna("prompt").values) for label in results.model.values}


def test_each_relation_gets_its_known_answer(store):
    results = grouped(store)
    shares = tr.analysis.recall_shares(results)
    assert shares.verdict.to_series().to_dict() == {"in attn": "attn", "in mlp": "mlp"}
    pairs = tr.analysis.control_differences(results).squeeze("pair")
    assert not pairs.paired.any() and pairs["first"] == "in attn"
    assert list(pairs.finding.values) == ["alike", "more", "less"]  # first block, attention, MLPs
    assert tr.analysis.verdicts(results)[0].startswith("These groups do not recall facts the same way")


def test_a_group_has_the_numbers_of_its_facts_alone(store):
    averages = tr.analysis.aie(grouped(store["restoration"], tr.read_groups(ROWS, "template")))
    for template, facts in zip(TEMPLATES, (FACTS[:12], FACTS[12:]), strict=True):
        found, alone = averages.sel(model=template), tr.analysis.aie(store.only(facts)).isel(model=0)
        np.testing.assert_allclose(found.aie, alone.aie, atol=1e-6)
        assert found.n_facts.max() == 12


def test_one_fact_in_two_templates_is_paired_and_keeps_its_words(store, severing):
    results = grouped(severing, tr.read_groups(ROWS, "template"))
    assert results.sizes["prompt"] == 12 and results.p_clean.notnull().all()
    for template in TEMPLATES:
        one = results.sel(model=template)
        assert list(one.text.values) == [template.format(subject) for subject in one.subject.values]
        by_text = severing.isel(model=0).swap_dims(prompt="text").p_corrupted
        assert (one.p_corrupted.values == by_text.sel(text=one.text.values).values).all()
    pairs = tr.analysis.control_differences(grouped(store["controls"], tr.read_groups(ROWS, "template")))
    # Half of the facts are attention's in both templates, which only pairing can show on so few.
    assert pairs.paired.all() and (pairs.n_facts == 12).all() and (pairs.finding == "alike").all()


def test_no_fact_is_lost_where_a_group_has_several_wordings(severing):
    results = grouped(severing, lambda fact: ["all", "likes"] if "likes" in fact.prompt else "all")
    prompts = [fact.prompt for fact in FACTS]
    assert members(results) == {"all": set(prompts), "likes": set(prompts[:12])}
    assert results.sizes["prompt"] == 24


def test_facts_are_found_under_another_relation_or_answer_and_by_id(severing):
    renamed = {tr.Fact(fact.prompt, fact.subject, ["other", fact.object], "x"): fact.relation for fact in FACTS}
    for by in (renamed, {fact.id: fact.relation for fact in FACTS}, lambda fact: fact.relation):
        assert grouped(severing, by).equals(grouped(severing))


def test_several_models_are_paired_within_each_group(severing):
    both = tr.join_models([severing, severing.isel(prompt=slice(20)).assign_coords(model=["twin"])])
    results = grouped(both)
    assert list(results.model_name.values) == ["mixed", "mixed", "twin", "twin"] and results.sizes["prompt"] == 24
    for group in ("in attn", "in mlp"):
        difference = results.p_clean.sel(model=f"twin: {group}") - results.p_clean.sel(model=f"mixed: {group}")
        assert difference.count() == (severing.relation[:20] == group).sum() and abs(difference).max() == 0


def test_what_is_left_out_is_named(severing, caplog):
    labels = dict(zip(FACTS, [*"a" * 7, *"b" * 6, *"c" * 5, *"ddd", "", None, float("nan")], strict=True))
    results = grouped(severing, labels, most=2)
    assert {label: len(texts) for label, texts in members(results).items()} == {"a": 7, "b": 6}
    for note in ("3 of the 24 facts are in no group", "left out: d (3)", "2 largest of 3 groups", "Left out: c."):
        assert note in caplog.text and note in results.left_out


@pytest.mark.parametrize(
    ("by", "cause"),
    [("subject", "two groups with at least 5 facts"), ("language", "read_groups"), ([1], "by is a list")],
)
def test_what_cannot_be_grouped_is_refused(severing, by, cause):
    with pytest.raises(tr.TraceError, match=cause):
        grouped(severing, by)
    with pytest.raises(tr.TraceError, match="grouped already"):
        grouped(grouped(severing))


def test_any_column_is_read():
    cells = [{"a": True}, {"a": 1990.0}, {"a": ["x", " y"]}, {"a": None}, {}]
    rows = [row | {"Meta": cell} for row, cell in zip(ROWS, cells, strict=False)]
    groups = tr.read_groups([*rows, rows[0] | {"Meta": {"a": "again"}}], "meta.a")
    assert groups == dict(zip(FACTS, [["True", "again"], ["1990"], ["x", "y"], [], []], strict=False))
    with pytest.raises(tr.TraceError, match=r"name one, as in meta\.a"):
        tr.read_groups(rows, "meta")


def test_groups_take_turns_with_the_same_facts_first():
    def first(n, column, rows):
        facts = inputs.read(Namespace(command="study", facts=rows, by=column, n=n), tr.read_facts)
        assert sorted(facts, key=repr) == sorted(tr.read_facts(rows), key=repr)
        return facts[:n]

    facts = first(10, "template", ROWS[:12] + ROWS[:17:-1])
    assert [fact.subject for fact in facts[::2]] == [fact.subject for fact in facts[1::2]]
    relations = [fact.relation for fact in first(30, "relation", "builtin")]
    assert sorted(map(relations.count, set(relations))) == [10, 10, 10]
    rows = [row | {"part": index % 4} for index, row in enumerate(ROWS)]
    facts = inputs.read(Namespace(command="study", facts=rows, by="part", n=10), tr.read_facts)
    assert [FACTS.index(fact) % 4 for fact in facts] == [0, 1] * 6 + [2] * 6 + [3] * 6


def test_the_command_compares_groups(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in mixed():
        part.save_pretrained("mixed")
    (tmp_path / "facts.json").write_text(json.dumps(ROWS))
    options = ["--facts", "facts.json", "--noise", "2", "--samples", "1", "--positions", "subject_last"]
    for wrong, cause in {"language": "no column 'language'", "subject": "two groups"}.items():
        assert main(["study", "mixed", "--by", wrong, *options]) == 1
        assert cause in capsys.readouterr().err and not list(tmp_path.glob("store/selection"))
    assert main(["study", "mixed", "--by", "template", "-n", "12", *options]) == 0
    page = (tmp_path / "store" / "report" / "index.html").read_text()
    assert all(template in page for template in TEMPLATES)
    for template in TEMPLATES:
        assert all(template.format(subject) in page for subject in SUBJECTS[:6])
