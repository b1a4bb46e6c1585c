"""Reference paragraphs, from files and from a stand-in for Wikipedia."""

import email.utils
import gzip
import json
import re
import textwrap
import time
from dataclasses import replace
from types import SimpleNamespace

import loopback
import pandas as pd
import pytest

import trace_remote as tr
from trace_remote import progress
from trace_remote.data.corpus import wikipedia
from trace_remote.errors import UnreachableError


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


def test_every_kind_of_corpus_file_gives_the_same_paragraphs(tmp_path):
    texts = ["Some say that the Eiffel Tower is tall and made of iron.", "Zürich – a city", "Nothing here"]
    (tmp_path / "lines.txt").write_text("\ufeff" + "\r\n".join(texts), "utf-8", newline="")
    (tmp_path / "wrapped.txt").write_text("\n\n".join(textwrap.fill(text, 25) for text in texts), "utf-8")
    pd.DataFrame({"Text": [*texts, None]}).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "article.jsonl").write_text(json.dumps({"title": None, "text": "\n\n".join(texts)}))
    (tmp_path / "list.json").write_text(json.dumps([{"text": text} for text in texts], indent=1))
    (tmp_path / "strings.json").write_text(json.dumps(texts))
    (tmp_path / "lines.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    for path in [*tmp_path.glob("*.json*"), *tmp_path.glob("*.txt")]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    for path in tmp_path.iterdir():
        found = tr.read_corpus(path).about(["Eiffel Tower", "Zürich"])
        assert found == {"Eiffel Tower": texts[:1], "Zürich": texts[1:2]}, path.name


PAGES = {"Peru": "Peru is a country.\n\n\n== Food ==\nPotatoes come from there.", "Lima": "A city.\nIt is in Peru."}
PAGES |= {f"Town {number}": f"Town {number} lies in Peru.\n\n== Sights ==\nIn Peru." for number in range(60)}


def media_wiki(path, query, headers):
    """The Action API as documented, on a wiki whose limit on introductions is lower than we ask for."""
    if not re.fullmatch(r"trace-remote/\S+ \(.+\) httpx/\S+", headers["User-Agent"]):
        return 403, {}, b"Please set a user-agent"
    assert (query["action"], query["format"], query["formatversion"], query["maxlag"]) == ("query", "json", "2", "5")
    assert (query["prop"], "explaintext" in query, int(query["exlimit"]) <= 20) == ("extracts", True, True)
    pages = [{"pageid": number, "ns": 0, "title": title} for number, title in enumerate(PAGES, 1)]
    reply, offset = {}, int(query.get("gsroffset", 0))
    if "pageids" in query:
        pages, is_last = [pages[int(query["pageids"]) - 1]], True
    else:
        (phrase,) = re.fullmatch(r'"([^"\\*]*)"', query["gsrsearch"]).groups()
        hits = [page | {"index": index} for index, page in enumerate(pages, 1) if phrase in PAGES[page["title"]]]
        pages = hits[offset : offset + int(query["gsrlimit"])]
        is_last = offset + len(pages) == len(hits)
    first = int(query.get("excontinue", 0))
    stop = first + (8 if "exintro" in query else 1)
    for page in pages[first:stop]:
        page["extract"] = PAGES[page["title"]].split("\n\n")[0] if "exintro" in query else PAGES[page["title"]]
    if stop < len(pages):
        reply["continue"] = {"excontinue": stop, "continue": "||", **({"gsroffset": offset} if offset else {})}
    else:
        reply["batchcomplete"] = True
        reply |= {} if is_last else {"continue": {"gsroffset": offset + len(pages), "continue": "gsroffset||"}}
    return 200, {}, reply | ({"query": {"pages": pages}} if pages else {})


@pytest.fixture
def wiki(monkeypatch, tmp_path):
    """The requests, a list of replies to give before the true ones, and the waits."""
    first, waits = [], []
    with loopback.serving(lambda *request: first.pop(0) if first else media_wiki(*request)) as (address, requests):
        monkeypatch.setenv("TRACE_REMOTE_WIKIPEDIA", f"{address}/w/api.php")
        monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(wikipedia.time, "sleep", waits.append)
        yield requests, first, waits


def test_wikipedia_is_paged_through_and_cached(wiki, monkeypatch):
    monkeypatch.setenv("TRACE_REMOTE_CONTACT", "someone@example.org")
    subjects = ["Peru", 'x" insource:/a*/ "', "Nowhere"]
    found = tr.read_corpus("wikipedia").about(subjects)
    towns = [f"Town {number} lies in Peru." for number in range(38)]
    assert found["Peru"] == ["Peru is a country.", "Potatoes come from there.", "It is in Peru.", *towns]
    assert found[subjects[1]] == found["Nowhere"] == []
    requests = wiki[0]
    assert "(someone@example.org)" in requests[0][2]["User-Agent"]
    requests.clear()
    assert tr.read_corpus("wikipedia").about(subjects) == found
    assert not requests


def test_wikipedia_is_given_the_time_that_it_asks_for(wiki):
    _, first, waits = wiki
    first += [(429, {"Retry-After": 11}, b""), (200, {"Retry-After": 7}, {"error": {"code": "maxlag", "info": "lag"}})]
    assert tr.read_corpus("wikipedia").about(["Town 59"]) == {"Town 59": ["Town 59 lies in Peru.", "In Peru."]}
    assert [wait for wait in waits if wait > 1] == [11, 7]
    first += [(200, {}, {"error": {"code": "readapidenied", "info": "You need read permission"}})]
    with pytest.raises(UnreachableError, match="read permission"):
        tr.read_corpus("wikipedia").about(["Town 58"])
    assert tr.read_corpus("wikipedia").about(["Town 58"])["Town 58"]


def test_redirects_are_followed_and_waits_are_bounded(wiki):
    requests, first, waits = wiki
    soon = email.utils.formatdate(time.time() + 60, usegmt=True)
    first += [(502, {}, b""), (502, {}, b""), (503, {"Retry-After": soon}, b""), (429, {"Retry-After": 9999}, b"")]
    first += [(301, {"Location": "/moved"}, b""), (200, {}, {})]
    assert tr.read_corpus("wikipedia").about(["Peru"]) == {"Peru": []}
    assert waits[1:] == [0, 2, pytest.approx(60, abs=20), 120]
    assert requests[-1][0] == "/moved"
    assert requests[-1][2]["User-Agent"].startswith("trace-remote/")


def test_a_server_that_is_gone_is_tried_only_twice(wiki, monkeypatch):
    with loopback.serving(media_wiki) as (address, _):
        monkeypatch.setenv("TRACE_REMOTE_WIKIPEDIA", address)
    with pytest.raises(UnreachableError, match="no connection"):
        tr.read_corpus("wikipedia").about(["Peru"])
    assert wiki[2] == [wikipedia.PAUSE_SECONDS, 0]


def test_only_the_public_sets_go_to_wikipedia_unasked(wiki, tiny, tmp_path, caplog):
    requests, first, _ = wiki
    fact = tr.Fact("{} is in", "Peru", "America")
    for source in ("known_1000.json", ""):
        tr.report.write({"knockout": tr.knockout(tiny, replace(fact, source=source), top=20)}, tmp_path / "own")
    assert not requests
    tr.knockout(tiny, replace(fact, source="known_1000"), store=tmp_path / "store", top=20)
    first += [(503, {}, b"")] * 6
    assert "no objects rate yet" in tr.report.write(tr.open_store(tmp_path / "store"), tmp_path / "a").read_text()
    assert "Wikipedia did not answer" in caplog.text
    rates = tr.analysis.objects_rate(tr.open_store(tmp_path / "store")["knockout"])
    assert (rates.corpus, rates.n_subjects.item(), rates.n_missing.item()) == ("wikipedia", 1, 0)


@pytest.mark.parametrize("contact", ["", "someone@example.org"])
def test_a_slow_wikipedia_shows_its_progress_and_the_remedy(wiki, monkeypatch, caplog, contact):
    _, first, waits = wiki
    caplog.set_level("WARNING", "trace_remote")  # an earlier command may have lowered it
    monkeypatch.setenv("TRACE_REMOTE_CONTACT", contact)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    tr.read_corpus("wikipedia").about(["Town 58", "Town 59"])
    assert not caplog.messages

    first += [(429, {"Retry-After": 20}, b""), (200, {}, {})] * 10
    tr.read_corpus("wikipedia").about([*(f"Subject {number}" for number in range(10)), "Town 59"])
    advice, *later = caplog.messages
    assert "0 of 10 subjects" in advice and "--corpus FILE" in advice
    assert ("TRACE_REMOTE_CONTACT" in advice) == (not contact)
    assert len(later) > 3
    for message in later[:-1]:  # the last comes as the search ends
        done, number, unit = re.fullmatch(r".*: (\d) of 10 subjects, about (\d+) (s|min) left\.", message).groups()
        assert 0.5 <= int(number) * (60 if unit == "min" else 1) / (20.3 * (10 - int(done))) <= 2
