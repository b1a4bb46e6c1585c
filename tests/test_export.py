"""Exports of a store."""

import csv

import families
import pytest
import xarray as xr

import trace_remote as tr
from trace_remote.cli import main
from trace_remote.store.export_writer import as_text


@pytest.fixture(scope="module")
def store(tiny, tiny_facts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    facts = [tiny_facts[0], tr.Fact('=HYPERLINK("x"), {}\nis', "1984", "東京", "-1+1")]
    other = tr.load(families.build("gpt2", num_hidden_layers=2), tokenizer=families.tokenizer(), name="@other")
    for model in (tiny, other):
        tr.restore(model, facts, store=folder)
    tr.known(tiny, facts, None, store=folder)
    tr.knockout(tiny, facts, store=folder, top=5)
    tr.evaluate(tiny, tr.read_edits("builtin")[:2], generate=False, store=folder)
    return folder


def test_one_netcdf_file_opens_like_the_store(store, tmp_path):
    assert main(["export", str(tmp_path / "all.nc"), "--store", str(store)]) == 0
    original, shared = tr.open_store(store), tr.open_store(tmp_path / "all.nc")
    assert [run.id for run in shared.runs] == [run.id for run in original.runs]
    for experiment in original:
        xr.testing.assert_identical(shared[experiment].compute(), original[experiment].compute())
    assert tr.open_store(tmp_path / "all.nc", model="tiny")["restoration"].sizes["model"] == 1
    with xr.open_datatree(tmp_path / "all.nc") as tree:
        assert len(tree["restoration"].children) == 2
    assert main(["report", "--store", str(tmp_path / "all.nc"), "--where", "model=@other"]) == 0
    assert (tmp_path / "all-report" / "index.html").exists()
    with pytest.raises(tr.TraceError, match="exists"):
        original.export(tmp_path / "all.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "all.nc").read_bytes()[:5000])
    with pytest.raises(tr.TraceError, match="not a whole export"):
        tr.open_store(tmp_path / "cut.nc")


def test_csv_has_a_row_for_each_value_and_text_stays_text(store, tmp_path):
    results = tr.open_store(store)
    with results.export(tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    restoration = results["restoration"].compute()
    restored = [row for row in rows if row["variable"] == "p_restored"]
    assert len(restored) == restoration.p_restored.count()
    for row in restored[::37]:
        labels = {name: row[name].removeprefix("'") for name in ("model", "prompt", "module")}
        cell = restoration.p_restored.sel(**labels, position=int(row["position"]), layer=int(row["layer"]))
        assert (float(row["value"]), row["token"].removeprefix("'")) == (pytest.approx(cell.item()), cell.tokens.item())
    odd = next(row for row in rows if row["object"] == "東京" and row["model"] != "tiny")
    assert [odd[name] for name in ("model", "subject", "relation")] == ["'@other", "'1984", "'-1+1"]
    assert odd["text"] == '\'=HYPERLINK("x"), 1984\nis'
    assert sum(row["variable"] == "top_tokens_clean" and bool(row["text_value"]) for row in rows) == 10


def test_what_a_spreadsheet_would_misread_is_marked():
    for text in ("=1", " =1", "+x", "\tx", "007", "1e5", "3/4", "March 1", "TRUE", "50%", "'s", "#N/A", "12:30 pm"):
        assert as_text(text) == f"'{text}"
    for text in ("Paris", "March", "Xbox 360", "e", "a=b", "1984 is a novel", ""):
        assert as_text(text) == text
