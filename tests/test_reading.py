"""Facts and edit requests, from files as people save them and from tables in memory."""

import datetime
import gzip
import json
import subprocess
import sys
import zipfile
from dataclasses import replace

import datasets
import loopback
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote.cli import main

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
        ("a.json", json.dumps({"version": 1, "facts": RECORDS})),
        ("a.csv", CSV + "\ufeffprompt,subject,object,relation\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert tr.read_facts(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.replace("Namibia", "").encode(), r"a.csv, line 4: It has no object"),
        ("a.csv", CSV.replace('"', "").encode(), r"line 3: It has more cells"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"a,b,c\n1,2,3\n", "no header"),
        ("a.json", b'[{"prompt": "A is", "subject": "B", "object": "c"}]', "record 1: The subject 'B'"),
        ("a.json", b"[1]", "not a record"),
        ("a.json", b"[]", "holds no facts"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"prompt": "A is", "subject": "A", "object": "c"}\n{oops', "line 2: It is not valid JSON"),
        ("a.pkl", b"", "format"),
        ("a.csv", CSV.replace('by",', "by,").encode(), "line 3: Its quotes are unclear"),
        ("a.json", b'{"prompt": "{} is", "subject": "A", "subject": "B", "object": "c"}', "two fields named subject"),
        ("a.xlsx", b"prompt,subject", "not a workbook"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-20], "not a whole gzip"),
        ("a.json.gz", b"[]", "not a whole gzip"),
        ("a.parquet.gz", b"", "unpack it"),
        (
            "a.csv",
            b"Title\nprompt;subject;Capital\n",
            "for the object among 'prompt, subject, Capital': [^;]*object=NAME",
        ),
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


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda table, path: table.to_csv(path)),
        ("a.json", lambda table, path: table.to_json(path)),
        ("a.json", lambda table, path: table.to_json(path, orient="index")),
        ("a.json", lambda table, path: table.to_json(path, orient="table")),
        ("a.json", lambda table, path: table.to_json(path, orient="records", lines=True)),
        ("a.json", lambda table, path: table.to_json(path, orient="split")),
        ("a.jsonl.gz", lambda table, path: table.to_json(path, orient="records", lines=True)),
        ("a.json.gz", lambda table, path: table.to_json(path)),
        ("a.csv.gz", lambda table, path: table.to_csv(path)),
        ("a.csv", lambda table, path: table.rename(columns={"object": "Answer"}).to_csv(path)),
        ("a.xlsx", lambda table, path: table.to_excel(path, startrow=3, startcol=2)),
        ("a.parquet", lambda table, path: table.to_parquet(path)),
    ],
)
def test_files_that_pandas_writes(tmp_path, name, write):
    write(pd.DataFrame(RECORDS), tmp_path / name)
    assert tr.read_facts(tmp_path / name) == EXPECTED


def test_tables_in_memory():
    table, dataset = pd.DataFrame(RECORDS), datasets.Dataset.from_list(RECORDS)
    sources = [RECORDS, iter(RECORDS), table, table.set_index("subject"), table.to_dict("list"), dataset]
    for source in [*sources, table.assign(subject=["Łódź", 1984.0, "NA"]).reindex([0, 7, 1, 2])]:
        assert tr.read_facts(source) == EXPECTED
    with pytest.raises(tr.TraceError, match="index 2: It has no subject"):
        tr.read_facts(table.assign(subject=["Łódź", "1984", float("nan")]))
    with pytest.raises(tr.TraceError, match=r"splits train: pass one, as in dataset\['train'\]"):
        tr.read_facts(datasets.DatasetDict({"train": dataset}))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path):
    header = [" Prompt", "SUBJECT", "object ", "relation"]
    rows = [["My facts"], [], header, *([*record.values()] for record in RECORDS), [None, " "]]
    rows[4][1] = 1984
    assert tr.read_facts(workbook(tmp_path / "a.xlsx", notes=[["See overleaf"]], facts=rows)) == EXPECTED
    both = workbook(tmp_path / "b.xlsx", old=rows[:4], new=rows)
    with pytest.raises(tr.TraceError, match="choose from old, new"):
        tr.read_facts(both)
    assert tr.read_facts(both, sheet="new") == EXPECTED
    for value, cause in ((datetime.date(2001, 9, 11), "datetime, not text"), ("#N/A", "error #N/A"), (True, "bool")):
        with pytest.raises(tr.TraceError, match=f"sheet s, row 2: Its subject is .*{cause}"):
            tr.read_facts(workbook(tmp_path / "c.xlsx", s=[header, ["{} is", value, "x"]]))
    book = openpyxl.load_workbook(workbook(tmp_path / "d.xlsx", s=[header, ["{} is", 7, "a spy"]]))
    book["s"]["B2"].number_format = "000"
    book.save(tmp_path / "d.xlsx")
    assert tr.read_facts(tmp_path / "d.xlsx")[0].subject == "007"


def test_quotes_as_people_type_them(tmp_path):
    rows = ['"{}, who plays the" ,"Weird Al" Yankovic,"accordion" ', '{} is,"open,x', "{} is in,Rome,Italy"]
    (tmp_path / "a.csv").write_text("\n".join(["prompt,subject,object", *rows]))
    texts = [fact.text for fact in tr.read_facts(tmp_path / "a.csv", skip_bad=True)]
    assert texts == ['"Weird Al" Yankovic, who plays the accordion', "Rome is in Italy"]


def test_several_prompts_in_a_cell(tmp_path):
    shared = {"prompt": "{} is in", "subject": "Japan", "answers": ["Asia", "the East"]}
    paraphrases = ("A list\nof things. Japan's place is", 'The Japanese say "Japan" is in')
    record = shared | {"paraphrases": [paraphrases[0], 'The Japanese say "{}" is in']}
    dataset = datasets.Dataset.from_list([record])
    dataset.to_csv(tmp_path / "numpy.csv")
    pd.DataFrame([record | {"paraphrases": json.dumps([None, *record["paraphrases"]])}]).to_csv(tmp_path / "json.csv")
    for source in (dataset.to_pandas(), tmp_path / "numpy.csv", tmp_path / "json.csv"):
        (fact,) = tr.read_facts(source)
        assert (fact.object, fact.paraphrases) == ("Asia", paraphrases)
    for kind, name, count in (
        (list, "paraphrases", 1),
        (pd.DataFrame, "rephrase", 1),
        (pd.DataFrame, "paraphrases", 2),
    ):
        assert len(tr.read_facts(kind([shared | {name: paraphrases[0]}]))[0].paraphrases) == count


cell = st.text("ab1 ,;\t\"'=é東\n", min_size=1, max_size=6).filter(lambda text: text.strip())


@settings(max_examples=40)
@given(rows=st.lists(st.tuples(cell, cell), min_size=1, max_size=3), delimiter=st.sampled_from(",;\t"))
def test_any_cells_survive_a_table(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    table = pd.DataFrame([("{} is", *row) for row in rows], columns=["prompt", "subject", "object"])
    table.to_csv(path, sep=delimiter, index=False)
    assert tr.read_facts(path) == [tr.Fact("{} is", *row) for row in rows]


def test_the_user_says_which_column_is_which(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Question,Entity,subject,Answer\n{} is in,Łódź,geography,Poland\n", "utf-8")
    columns = {"prompt": "question", "subject": "Entity", "object": "answer"}
    assert tr.read_facts(tmp_path / "a.csv", columns=columns) == [replace(EXPECTED[0], relation="")]
    with pytest.raises(tr.TraceError, match="no column 'truht'"):
        tr.read_edits(tmp_path / "a.csv", columns={"subject": "entity", "new": "answer", "old": "truht"})
    assert main(["study", "no-model", "--facts", str(tmp_path / "a.csv"), "--column", "question=prompt"]) == 1
    assert "There is no field 'question'" in capsys.readouterr().err


def test_bad_rows_can_be_skipped(tmp_path, caplog):
    lines = [json.dumps(RECORDS[0]), "{oops", json.dumps(RECORDS[1] | {"subject": ""}), json.dumps(RECORDS[2])]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert tr.read_facts(tmp_path / "a.jsonl", skip_bad=True) == EXPECTED[::2]
    assert all(words in caplog.text for words in ("line 2", "line 3: It has no subject", "2 of the 4 rows"))


@pytest.mark.parametrize(
    ("name", "text", "old", "paraphrases", "neighbour"),
    [
        ("counterfact.json", "developed by Microsoft", "Ferrari", 2, ("Ferrari 250 GTO is a product of", "Ferrari")),
        ("formats/easyedit_counterfact.json", "by Sega", "BBC", 1, ("BBC Radio, by", "BBC")),
        ("formats/knowedit_counterfact.json", "is Franche-Comté", "France", 0, ("Vreizh is", "Jean Le Fustec")),
        ("formats/knowedit_zsre.json", "to? Noctuidae", "Aspidoceratidae", 1, ("Epaspidoceras is", "genus")),
        ("formats/mend_zsre.json", "? unmanned aircraft", "uniform", 1, ("big lebowski", "Walter Sobchak")),
    ],
)
def test_public_edit_requests_need_no_options(shared, tmp_path, name, text, old, paraphrases, neighbour):
    records = json.loads((shared / "data" / name).read_bytes())
    requests = tr.read_edits(shared / "data" / name)
    first = requests[0]
    assert (len(requests), first.old, len(first.paraphrases)) == (len(records), old, paraphrases)
    assert first.text.endswith(text) and first.neighbours[0][0].endswith(neighbour[0])
    assert first.neighbours[0][1] == neighbour[1]
    for table in (pd.DataFrame(records[:20]), pd.json_normalize(records[:20])):
        table.to_csv(tmp_path / "a.csv")
        assert tr.read_edits(table) == tr.read_edits(tmp_path / "a.csv") == requests[:20]
    assert tr.read_edits(datasets.Dataset.from_list(records[:20])) == requests[:20]


def test_a_named_set_is_downloaded_once(tmp_path, monkeypatch):
    body = json.dumps([record | {"target_new": "Mars"} for record in RECORDS]).encode()
    replies = [(200, {}, b"<html>Log in"), (200, {"Content-Length": 9999}, body), (404, {}, b""), (503, {}, b"")]
    with loopback.serving(lambda *_: replies.pop(0) if replies else (200, {}, body)) as (address, requests):
        monkeypatch.setenv("TRACE_REMOTE_DATA_URL", address)
        monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path))
        for _ in range(3):
            with pytest.raises(tr.TraceError, match="Can't download"):
                tr.read_facts("counterfact")
        facts = tr.read_facts("counterfact")
        assert (facts, facts[0].source) == (EXPECTED, "counterfact")
        assert tr.read_edits("counterfact")[0].object == "Mars"
    assert [path for path, _, _ in requests] == ["/counterfact.json"] * 5
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["counterfact.json"]


CAPPED = """
import resource, sys
import trace_remote as tr
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
attempts = [lambda path=path: tr.read_facts(path) for path in sys.argv[2:]]
for attempt in [*attempts, lambda: tr.read_corpus(sys.argv[1]), lambda: tr.Noise(samples=10**9)]:
    try:
        attempt()
    except tr.TraceError as error:
        print(error)
"""


def test_input_past_a_limit_is_refused_in_bounded_memory_and_time(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**32)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**28 + 1))
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(bytes(2**24), 1) * 100)
    (tmp_path / "deep.json").write_text('{"a":' * 10**6)
    (tmp_path / "long.csv").write_text("prompt,subject,object\n{} " + "x" * 30_000 + ",a,b\n")
    (tmp_path / "many.json").write_text(json.dumps(RECORDS[0] | {"paraphrases": ["a"] * 10**5}))
    causes = {
        "huge.jsonl": "larger than 256 MB",
        "bomb.xlsx": "unpacks to more than",
        "bomb.csv.gz": "unpacks to more than 256 MB",
        "deep.json": "nested too deeply",
        "long.csv": "shorten it to 20,000",
        "many.json": "keep 200",
    }
    command = [sys.executable, "-c", CAPPED, "huge.jsonl", *causes]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, cause in zip(lines, [*causes.values(), "characters long", "from 1 to 200"], strict=True):
        assert cause in line
