"""The layouts of public sets, as published and as saved again. The records are model-written."""

import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr

OSLO = {"prompt": "{} is in", "subject": "Oslo"}
NEAR = [("Lyon is in", "France"), ("Kobe is in", "Japan")]
PROMPTS, ANSWERS = map(list, zip(*NEAR, strict=True))
FACT = tr.Fact(**OSLO, object="Norway")
REWRITE = OSLO | {"target_new": {"str": "Peru", "id": "Q1"}, "target_true": {"str": "Norway", "id": "Q2"}}
EDIT = OSLO | {"target_new": "Peru", "ground_truth": "Norway"}
ENGLISH = {"subject": "Oslo", "src": "Oslo is in", "alt": "Peru", "loc": "Lyon is in", "loc_ans": "France"}
GERMAN = {"subject": "Oslo", "src": "Oslo liegt in", "alt": "Peru", "loc": "Lyon liegt in", "loc_ans": "Frankreich"}


def request(old="Norway", **options):
    return tr.EditRequest(**OSLO, object="Peru", old=old, **options)


def saved_forms(records, folder):
    """The records, and what pandas and Hugging Face datasets make of them."""
    table, flat, dataset = pd.DataFrame(records), pd.json_normalize(records), datasets.Dataset.from_list(records)
    (folder / "a.json").write_text(json.dumps({"data": records}))
    (folder / "by_id.json").write_text(json.dumps(dict(enumerate(records, 7))))
    table.to_json(folder / "columns.json")
    flat.to_json(folder / "flat_columns.json")
    flat.to_csv(folder / "flat.csv.gz")
    flat.to_excel(folder / "flat.xlsx")
    table.to_csv(folder / "cells.tsv", sep="\t")
    dataset.to_pandas().to_csv(folder / "numpy.csv")
    dataset.to_pandas().to_parquet(folder / "a.parquet")
    return [records, table, flat, dataset, dataset.to_pandas(), *sorted(folder.iterdir())]


EDITS = {
    "PEAK": (
        {"requested_rewrite": REWRITE, "para_add_prompts": ["{} lies in"], "neighborhood_prompts": [*map(list, NEAR)]},
        {},
        [request(neighbours=NEAR, paraphrases=["Oslo lies in"])],
    ),
    "EasyEdit": (
        EDIT | {"locality": {"neighborhood": {"prompt": PROMPTS, "ground_truth": ANSWERS}}},
        {},
        [request(neighbours=NEAR)],
    ),
    "a path to the neighbours": (
        EDIT | {"tests": {"near": {"prompt": PROMPTS, "ground_truth": ANSWERS}}},
        {"columns": {"neighbours": "tests.near.prompt"}},
        [request(neighbours=NEAR)],
    ),
    "paths through a list": (
        EDIT | {"tests": [{"q": prompt, "a": answer} for prompt, answer in NEAR]},
        {"columns": {"neighbours": "tests.q", "neighbour_answers": "tests.a"}},
        [request(neighbours=NEAR)],
    ),
    "a placeholder": (EDIT | {"ground_truth": "<|endoftext|>"}, {}, [request("")]),
    "KnowEdit": (
        EDIT | {"locality": {"Forgetfulness": [{"prompt": "Lyon is in", "ground_truth": [["France", "FR"]]}]}},
        {},
        [request(neighbours=NEAR[:1])],
    ),
    "MQuAKE": (
        {"requested_rewrite": [REWRITE, REWRITE | {"subject": "Bodø"}], "answer": "Europe", "questions": ["Where?"]},
        {},
        [request(), tr.EditRequest("{} is in", "Bodø", "Peru", old="Norway")],
    ),
    "one of a list": (
        {"requested_rewrite": [REWRITE | {"subject": "Bodø"}, REWRITE]},
        {"columns": {"subject": "requested_rewrite[1].subject"}},
        [request()],
    ),
    "QAEdit": (
        OSLO | {"target": "Peru", "locality": [{"loc": prompt, "loc_ans": answer} for prompt, answer in NEAR]},
        {},
        [request("", neighbours=NEAR)],
    ),
    "CKnowEdit": (
        OSLO
        | {"target_old": "Norway", "target_new": "Peru", "locality": [{"prompt": "Lyon is in", "answer": "France"}]},
        {},
        [request(neighbours=NEAR[:1])],
    ),
    "MzsRE": ({"de": GERMAN, "en": ENGLISH}, {"under": "en"}, [request("", neighbours=NEAR[:1])]),
    "Polyglot-or-Not": (
        {"stem": "Oslo is in", "true": "Norway", "false": "Peru <br> Mali", "subject": "Oslo"},
        {"columns": {"new": "false.0"}},
        [request()],
    ),
    "RippleEdits with labels": (
        {"edit": {"prompt": "Oslo is in Peru.", "subject": "Oslo", "target": "Peru"}, "kind": "popular"},
        {"under": "edit"},
        [request("")],
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_edit_requests_in_every_saved_form(tmp_path, name):
    record, options, expected = EDITS[name]
    for source in saved_forms([record] * 2, tmp_path):
        assert tr.read_edits(source, **options) == expected * 2, source
        assert tr.read_edits(source, **options)[0].id == expected[0].id, source


TRIPLE = {"sub_label": "Oslo", "obj_label": "Norway", "sub": "Q585", "obj": "Q20", "sub_aliases": ["Christiania"]}
FACTS = {
    "BMLAMA": ({"Prompt": "{} is in <mask>.", "Ans": "Norway", "Candidate Ans": "Peru", "Subject": "Oslo"}, {}, ()),
    "ParaRel": (TRIPLE | {"pattern": "[X] is in [Y] ."}, {}, ()),
    "Google-RE": (TRIPLE | {"masked_sentences": ["Oslo is in [MASK] ."], "obj_aliases": ["Norge"]}, {}, ("Norge",)),
    "T-REx": (TRIPLE | {"evidences": [{"masked_sentence": "[MASK] has Oslo."}]}, {"template": "[X] is in [Y] ."}, ()),
    "PopQA": (
        {"subj": "Oslo", "obj": "Norway", "question": "Oslo is in", "possible_answers": '["Norway", "Norge"]'},
        {},
        ("Norge",),
    ),
    "zsRE": (OSLO | {"answers": ["Norway", "Norge"], "alt": "Peru"}, {}, ("Norge",)),
    "answers as records": (OSLO | {"answer": {"value": "Norway", "aliases": ["Norge"]}}, {}, ("Norge",)),
    "MQuAKE": ({"requested_rewrite": [REWRITE], "answer": "Europe", "answer_alias": ["EU"]}, {}, ()),
    "Polyglot-or-Not": (OSLO | {"true": "Norway <br> Norge", "false": "Peru <br> Mali"}, {}, ("Norge",)),
}  # fmt: skip


@pytest.mark.parametrize("name", FACTS)
def test_facts_in_every_saved_form(tmp_path, name):
    record, options, aliases = FACTS[name]
    for source in saved_forms([record] * 2, tmp_path):
        assert [(fact, fact.aliases) for fact in tr.read_facts(source, **options)] == [(FACT, aliases)] * 2, source


def test_the_user_picks_among_languages():
    records, german = [{"id": 1, "en": ENGLISH, "de": GERMAN}], tr.read_edits([GERMAN])
    with pytest.raises(tr.TraceError, match=r"parts en, de: choose one, as in --under en \(under='en'\)\.$"):
        tr.read_edits([*records, {"en": ENGLISH}], skip_bad=True)
    with pytest.raises(tr.TraceError, match="no record under 'fr': choose from en, de"):
        tr.read_edits(records, under="fr")
    assert tr.read_edits([{"de": GERMAN}]) == tr.read_edits({"en": [ENGLISH], "de": [GERMAN]}, under="de") == german
    assert tr.read_edits(records, columns={"prompt": "de.src", "subject": "de.subject", "new": "de.alt"}) == german


def test_a_part_takes_only_its_subject_from_another_fact():
    record = EDIT | {"rephrase": "Oslo lies in", "more": [{"prompt": "Oslo is on the", "answer": "coast"}]}
    (fact,) = tr.read_facts([record], under="more")
    assert (fact.text, fact.paraphrases) == ("Oslo is on the coast", ())


def test_easyedits_lists_of_arguments():
    locality = {"neighborhood": {"prompt": PROMPTS, "ground_truth": ANSWERS}}
    lists = {"prompts": ["Oslo is in"] * 2, "subject": ["Oslo"] * 2, "target_new": ["Peru"] * 2}
    assert tr.read_edits(lists | {"locality_inputs": locality}) == [request("", neighbours=[own]) for own in NEAR]


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        ({"sub_label": "Oslo", "new": "Peru"}, {}, r"no prompt among its fields \(sub_label, new\).*--template"),
        ({"subject": "Oslo", "new": "Peru"}, {"template": "It is in"}, "no place for the subject"),
        ({"subject": "Oslo", "new": "Peru"}, {"template": "[Y] holds [X]"}, "before the subject"),
        (OSLO | {"false": "Peru <br> Mali"}, {}, r"2 new objects .*--column new=false\.0"),
        (OSLO | {"false": ["Peru", "Mali"]}, {}, "2 new objects"),
        ({"edit": {"prompt": "Oslo is in", "subject_id": "Q1", "new": "Peru"}}, {}, r"no subject .*edit\.subject_id"),
        (EDIT | {"prompt": {"en": "{} is in", "de": "{} ist in"}}, {}, r"parts en, de: .*prompt=prompt\.en"),
        (EDIT | {"locality": {"prompt": [*PROMPTS, "x"], "ground_truth": ANSWERS}}, {}, "3 neighbours and 2 answers"),
        (EDIT | {"locality": [{"prompt": "Lyon is in", "gold": "France"}]}, {}, r"no answer among .*\(prompt, gold\)"),
        (EDIT | {"locality": [{"prompt": "Lyon is in", "ground_truth": None}]}, {}, "has no answer"),
        (EDIT | {"neighbours": [["Lyon is in", "France", "FR"]]}, {}, r"write it as \[prompt, answer\]"),
        (EDIT, {"columns": {"neighbours": "locality.near"}}, r"no column 'locality\.near'"),
        ([EDIT | {"subject": ["Oslo", "Bodø"]}], {}, "2 subjects"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused_with_its_cause(record, options, cause):
    with pytest.raises(tr.TraceError, match=cause):
        tr.read_edits([record], **options)


def test_a_placeholder_is_no_true_fact():
    with pytest.raises(tr.TraceError, match="no true object, only the placeholder"):
        tr.read_facts([EDIT | {"ground_truth": "<|endoftext|>", "target": "Peru"}])


def test_what_is_not_scored_is_said_once(caplog):
    tr.read_edits([EDIT | {"location": "north", "portability": {"Reasoning": []}, "case_id": 1}])
    tr.read_facts([EDIT | {"portability": {"prompt": "Its capital is", "ground_truth": "Lima"}}])
    assert not caplog.records
    record = ENGLISH | {"port": "Its capital is", "locality": [{"prompt": "Kobe is in", "answer": "Japan"}]}
    tr.read_edits([{"en": record, "new_single_hops": [{"question": "Where?"}]}] * 3)
    (message,) = caplog.messages
    assert message.endswith("are not scored: port, locality, new_single_hops.")


def test_a_template_that_may_not_be_meant_is_said(caplog):
    facts = tr.read_facts([TRIPLE | {"predicate_id": name} for name in ("P17", "P30")], template="{} is in")
    assert [fact.relation for fact in facts] == ["P17", "P30"]
    assert tr.read_facts([EDIT], template="{} lies in") == [FACT]
    assert "used for 2 relations" in caplog.messages[0] and "was not used" in caplog.messages[1]


def test_ids_stay_those_of_existing_stores():
    record = {"subj": "Oslo", "obj": "Norway", "prop": "country", "question": "Oslo is in", "o_aliases": ["Norge"]}
    (fact,) = tr.read_facts([record], columns={"prompt": "question", "subject": "subj", "object": "obj"})
    assert (fact.id, request(neighbours=NEAR).id) == ("53da66fab510165c", "5c9bbbaa0488e92a")


@settings(max_examples=25)
@given(numbers=st.lists(st.integers(0, 3000), min_size=1, max_size=4), name=st.sampled_from(["a.csv", "a.json"]))
def test_a_column_with_a_gap_reads_as_from_the_dataframe(tmp_path_factory, numbers, name):
    table, path = pd.DataFrame(OSLO | {"object": [*numbers, None]}), tmp_path_factory.mktemp("gap") / name
    table.to_csv(path) if name == "a.csv" else table.to_json(path, orient="records")
    assert [fact.object for fact in tr.read_facts(path, skip_bad=True)] == list(map(str, numbers))


def test_a_version_keeps_its_zero_and_a_year_does_not_gain_one(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,subject,object\n{} is at,USB,3.0\n{} began in,Apple,1976.0\n")
    assert [fact.object for fact in tr.read_facts(tmp_path / "a.csv", skip_bad=True)] == ["3.0"]
    with pytest.raises(tr.TraceError, match=r"line 3: Its object is 1976\.0.*write 1976\."):
        tr.read_facts(tmp_path / "a.csv")


@settings(max_examples=30)
@given(path=st.lists(st.sampled_from(["a", "Data", "x y", 0, 1]), min_size=1, max_size=4))
def test_any_nested_field_is_named_by_its_path(path):
    value = "Norway"
    for step in reversed(path):
        value = ["other"] * step + [value] if isinstance(step, int) else {step: value, "z": "other"}
    columns = {"object": ".".join(map(str, ["deep", *path]))}
    for source in ([OSLO | {"deep": value}], pd.json_normalize([OSLO | {"deep": value}])):
        assert tr.read_facts(source, columns=columns) == [FACT]


names = st.sampled_from(["prompt", "subject", "new", "object", "locality", "requested_rewrite", "en", "0", "en.src"])
leaves = st.sampled_from(["{} is in", "Oslo", "", None, 1, True, "['a'", '["a"]'])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4))


@settings(max_examples=200)
@given(extra=st.dictionaries(names, values, max_size=3), base=st.sampled_from([{}, EDIT]))
def test_any_record_is_read_or_refused_in_our_own_words(extra, base):
    for source in (base | extra, [base | extra]):
        for read in (tr.read_facts, tr.read_edits):
            try:
                assert read(source)
            except tr.TraceError as error:
                assert "\n" not in str(error)


def test_a_doubtful_true_object_is_said(caplog):
    assert tr.read_facts([OSLO | {"target": "Norway"}, OSLO | {"target_old": "Norway"}]) == [FACT] * 2
    assert "edit's new object" in caplog.messages[0] and "object=target_new" in caplog.messages[1]
