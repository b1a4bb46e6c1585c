"""Pairs as users write them: in files, with labels, from facts; and what is wrong with them, named."""

import json

import families
import numpy as np
import pandas as pd
import pytest

import trace_remote as tr

PAIRS = [
    tr.Pair("The X is in", "The Z is in", ["city", "country"], "of", labels={"Name": "X", "verb": 2}),
    tr.Pair("In 17", "In 19", "50", ["01", "02"], space=False),
]
ROWS = [
    {name: getattr(pair, name) for name in ("clean", "corrupted", "answer", "foil", "labels", "space")}
    for pair in PAIRS
]
AS_TEXT = pd.DataFrame([{k: v if isinstance(v, str | bool) else json.dumps(v) for k, v in row.items()} for row in ROWS])
WRITERS = {
    "json": lambda path: path.write_text(json.dumps({"pairs": ROWS})),
    "by-columns.json": lambda path: path.write_text(json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
    "jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "csv": lambda path: AS_TEXT.to_csv(path, encoding="utf-8-sig"),
    "flat.csv": lambda path: pd.json_normalize(json.loads(json.dumps(ROWS))).to_csv(path, sep=";", index=False),
    "tsv.gz": lambda path: AS_TEXT.rename(columns=str.title).to_csv(path, sep="\t", index=False),
    "xlsx": lambda path: AS_TEXT.to_excel(path, index=False),
    "parquet": lambda path: AS_TEXT.to_parquet(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_pairs(kind, tmp_path):
    WRITERS[kind](path := tmp_path / f"pairs.{kind}")
    found = tr.read_pairs(path)
    assert (found, [pair.id for pair in found]) == (PAIRS, [pair.id for pair in PAIRS])
    assert found[0].source == path.name


def test_columns_can_be_named_and_bad_rows_are(tmp_path, caplog):
    (path := tmp_path / "pairs.csv").write_text("a,corrupted,answer,wrong\nX is,Z is,in,of\nX is,X is,in,of\n")
    with pytest.raises(tr.TraceError, match="no column for the clean or the foil"):
        tr.read_pairs(path)
    columns = {"clean": "a", "foil": "wrong"}
    with pytest.raises(tr.TraceError, match=r"line 3.*are both 'X is'"):
        tr.read_pairs(path, columns=columns)
    assert tr.read_pairs(path, columns=columns, skip_bad=True) == [tr.Pair("X is", "Z is", "in", "of")]
    assert "Skipped 1 of the 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"foil": ["of", "in"]}, "both an answer and a foil"),
        ({"answer": []}, "no answer|answer is"),
        ({"labels": {"a": "is"}}, "stand 2 times"),
        ({"labels": {"a": "Y"}}, "not whole words"),
        ({"labels": {"a": "2"}}, "index or a word"),
        ({"labels": {"all": "X"}}, "choose another name"),
        ({"labels": "X"}, "write them as"),
        ({"space": "maybe"}, "true or false"),
    ],
)
def test_what_is_wrong_with_a_row(change, words):
    with pytest.raises(tr.TraceError, match=words):
        tr.read_pairs([{"clean": "X is 2 is", "corrupted": "Z is 2 is", "answer": "in", "foil": "of"} | change])


def test_a_pair_of_two_lengths_is_named_with_both_tokenisations(tiny, caplog):
    uneven = tr.Pair("The X is in", "The XZ is in", "city", "of")
    with pytest.raises(tr.TraceError, match=r"'The X is in'.*4 tokens.*' X', ' is'.*5 tokens.*' X', 'Z'.*1 of the 2"):
        tr.patch_pairs(tiny, [PAIRS[0], uneven])
    found = tr.patch_pairs(tiny, [PAIRS[0], uneven], positions="verb", skip_bad=True)
    assert found.prompt.values.tolist() == [PAIRS[0].id]
    assert "differ in length" in caplog.text
    assert found.roles.values.ravel().tolist() == ["start", "Name", "verb", "last"]
    assert found.score_patched.dropna("position", how="all").position.values.tolist() == [2]


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (tr.patch_pairs, {"sites": "head"}, "choose from blocks"),
        (tr.patch_pairs, {"parts": "query"}, "add 'heads'"),
        (tr.patch_pairs, {"sites": "neurons"}, "name some"),
        (tr.patch_pairs, {"sites": "heads", "heads": [1.1]}, "as text"),
        (tr.patch_pairs, {"sites": "heads", "heads": ["4.0"]}, "no head 4.0"),
        (tr.patch_pairs, {"sites": "neurons", "neurons": (0, 48)}, "0 to 47"),
        (tr.patch_pairs, {"positions": "noun"}, "no position 'noun'"),
        (tr.patch_pairs, {"positions": 5}, "has 4 tokens"),
        (tr.patch_paths, {"to": ["2.1"]}, "needs their part"),
        (tr.patch_paths, {"to": ["0.1"], "part": "key"}, "No head comes before"),
        (tr.patch_paths, {"positions": "Name"}, "Only the last token"),
        (tr.restore, {"score": tr.TopTokens()}, "no top tokens"),
        (tr.screen, {"points": 5}, "from 0 to 1"),
        (tr.screen, {"positions": 0}, "choose later positions"),
        (tr.restore, {"noise": tr.Noise(0.1)}, "second prompt is its corruption"),
    ],
)
def test_slips_are_told_what_to_write(tiny, function, options, words):
    with pytest.raises(tr.TraceError, match=words):
        function(tiny, PAIRS[0], **options)


def test_an_answer_that_begins_its_foil_is_refused_and_a_shared_start_is_named(tiny, caplog):
    with pytest.raises(tr.TraceError, match=r"\[' is'\].*\[' is', ' in'\].*never be the likelier"):
        tr.patch_pairs(tiny, tr.Pair("The X", "The Z", "is", "is in"))
    with pytest.raises(tr.TraceError, match="no direct path"):
        tr.patch_paths(tiny, tr.Pair("The X", "The Z", "is of", "is in"))
    assert "begin with the same token" in caplog.text
    with pytest.raises(tr.TraceError, match="There is a space"):
        tr.Pair("2 + 3 = ", "2 + 4 = ", "5", "6", space=False)


def test_the_space_before_a_number_belongs_to_the_prompts(tiny):
    found = tr.patch_pairs(tiny, tr.Pair("The X is", "The Z is", "5", "9"), positions="last").isel(model=0, prompt=0)
    assert found.tokens.values.tolist() == ["The", " X", " is", " "]
    restored = found.score_patched.sel(module="hidden").isel(position=-1, layer=-1)
    assert abs(restored - found.score_clean).max() < 1e-5


def test_a_knockout_on_a_pair_acts_on_the_clean_prompt(tiny):
    pair, zeroed = tr.Pair("The X is in", "The Z is in", "of", "in"), {"zeroed": tr.Patch("mlp", 1, "last", "zero")}
    for run, name in ((tr.knockout_edges, "edge_cut"), (lambda *args: tr.patch(*args, zeroed), "patched")):
        found = run(tiny, pair)[f"score_{name}"].sel(score="probability")
        np.testing.assert_allclose(found, run(tiny, pair.fact)[f"p_{name}"], rtol=1e-4)
    with pytest.raises(tr.TraceError, match="to no effect"):
        tr.patch(tiny, pair, {"early": tr.Patch("mlp", 1, 0)})


def test_experiments_for_facts_run_on_pairs(tiny):
    restored = tr.restore(tiny, PAIRS[0], window=1).score_restored
    assert abs(restored - tr.patch_pairs(tiny, PAIRS[0]).score_patched).max() < 1e-5
    assert tr.lens(tiny, PAIRS[0], top=1).subject.item() == "X"


def test_facts_become_the_pairs_that_a_swap_runs(tiny, caplog):
    facts = tr.read_facts("builtin")[:40]
    pairs = tr.pairs_from_facts(tiny, facts, pool=tr.read_facts("builtin"))
    assert 5 < len(pairs) <= 40
    by_text = {fact.text: fact for fact in tr.read_facts("builtin")}
    for pair in pairs:
        fact = by_text[f"{pair.clean} {pair.answer}"]
        others = [other for other in by_text.values() if (other.relation, other.object) == (fact.relation, pair.foil)]
        assert pair.corrupted in [fact.prompt.replace(fact.subject, other.subject) for other in others]
    found = tr.patch_pairs(tiny, pairs[0], positions="subject")
    fact = by_text[f"{pairs[0].clean} {pairs[0].answer}"]
    subject_end = len(families.tokenizer()(fact.prompt[: fact.subject_span[1]])["input_ids"])
    assert found.roles.values.ravel()[subject_end - 1] == "subject"
    with pytest.raises(tr.TraceError, match="no other subject"):
        tr.pairs_from_facts(tiny, facts[0])
