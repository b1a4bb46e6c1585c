"""Paragraphs about a subject, through the MediaWiki Action API. Requests go one at a time, and answers are cached."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import httpx

from trace_remote.cache import cache_folder, cached_json
from trace_remote.data import web
from trace_remote.data.corpus.ranking import Paragraph
from trace_remote.errors import UnreachableError, first_line
from trace_remote.ids import content_id
from trace_remote.progress import Pace, duration

log = logging.getLogger(__name__)

API = "https://en.wikipedia.org/w/api.php"
PAGES = 40
MOST_REQUESTS = 40
MOST_EXTRACTS = 20
"""The API's limit for introductions. It gives one whole article at a time."""
MOST_QUERY_CHARACTERS = 250
PAUSE_SECONDS = 0.3
MOST_WAITS = 6
REPORT_SECONDS = 30


def search(subjects: Sequence[str]) -> Iterator[tuple[str, list[Paragraph]]]:
    """For each subject: the best hit's whole article, and the introductions of the next."""
    api = os.environ.get("TRACE_REMOTE_WIKIPEDIA") or API
    paths = {subject: cache_folder("wikipedia", f"{content_id([api, subject])}.json") for subject in subjects}
    if missing := {subject for subject, path in paths.items() if not path.exists()}:
        log.info("Looking up %d subjects at %s; the paragraphs are cached.", len(missing), api)
    progress = _Progress(len(missing))
    with web.client(timeout=30) as client:
        client.event_hooks["response"].append(progress.notice)
        for subject, path in paths.items():
            yield subject, cached_json(path, partial(_paragraphs, client, api, subject))
            progress.done += subject in missing


class _Progress:
    """Silent unless the search is slow. It then warns, so that a script which set up no logging shows it too."""

    def __init__(self, total: int) -> None:
        self.done, self._total, self._pace = 0, total, Pace(0)
        self._due = 0.0
        self._advice = "The paragraphs so far are cached, and a file of your own (--corpus FILE) needs no lookup."
        if not os.environ.get("TRACE_REMOTE_CONTACT"):
            self._advice = (
                "It allows more requests if it can reach you: put your e-mail address in TRACE_REMOTE_CONTACT. "
                + self._advice
            )

    def notice(self, response: httpx.Response) -> None:
        self._pace.update(self.done)
        is_slow = response.status_code == httpx.codes.TOO_MANY_REQUESTS or self._pace.elapsed > REPORT_SECONDS
        if is_slow and self._pace.elapsed >= self._due:
            left = self._pace.left(self._total)
            # Its limits are by the minute, so the first requests say nothing of the speed.
            ending = f", about {duration(left)} left" if left and self._pace.elapsed > REPORT_SECONDS else ""
            log.warning(f"Wikipedia is slow: {self.done} of {self._total} subjects{ending}. {self._advice}".strip())
            self._due, self._advice = self._pace.elapsed + REPORT_SECONDS, ""


def _paragraphs(client: httpx.Client, api: str, subject: str) -> list[Paragraph]:
    # Inside quotes and without these signs, a subject is a phrase and never a search command.
    phrase = re.sub(r'["“”\\*?~]', " ", subject)[:MOST_QUERY_CHARACTERS].strip()
    if not phrase:
        return []
    hits = {"generator": "search", "gsrsearch": f'"{phrase}"', "gsrnamespace": 0, "gsrlimit": MOST_EXTRACTS}
    pages = _pages(client, api, {**hits, "exintro": 1, "exlimit": MOST_EXTRACTS})
    if pages:
        best = min(pages, key=lambda page: (page["title"] != subject, page.get("index", 0)))
        for whole in _pages(client, api, {"pageids": best["pageid"], "exlimit": 1}):
            best.update(whole)
    pages.sort(key=lambda page: page.get("index", 0))
    lines = ((page["title"], line.strip()) for page in pages for line in page.get("extract", "").splitlines())
    return [(title, line) for title, line in lines if line and not line.startswith("==")]


def _pages(client: httpx.Client, api: str, query: dict[str, Any]) -> list[dict[str, Any]]:
    """Follow `continue`. A page's extract can come in a later reply than the page, until its batch is complete."""
    pages: dict[int, dict[str, Any]] = {}
    position: dict[str, Any] = {}
    for _ in range(MOST_REQUESTS):
        reply = _ask(client, api, {"prop": "extracts", "explaintext": 1, **query, **position})
        for page in reply.get("query", {}).get("pages", []):
            pages.setdefault(page["pageid"], {}).update(page)
        position = reply.get("continue", {})
        if not position or (reply.get("batchcomplete") and len(pages) >= PAGES):
            break
    return list(pages.values())


def _ask(client: httpx.Client, api: str, query: dict[str, Any]) -> dict[str, Any]:
    parameters = {"action": "query", "format": "json", "formatversion": 2, "maxlag": 5, **query}
    for attempt in range(MOST_WAITS):
        time.sleep(PAUSE_SECONDS)
        try:
            response = web.get(client, httpx.URL(api).copy_merge_params(parameters))
            reply = response.json()
        except web.ERRORS as error:
            problem = "no connection" if isinstance(error, web.NO_CONNECTION) else first_line(error)[:120]
            break
        if "error" not in reply:
            return reply
        # The API reports its own errors with the status 200.
        problem = reply["error"].get("info", "an error")
        if not re.search("maxlag|ratelimited|too-busy|backend-error", reply["error"].get("code", "")):
            break
        time.sleep(web.retry_after(response, 5 * 2**attempt))
    raise UnreachableError(
        f"Wikipedia did not answer ({problem}): try again later, with your e-mail address in TRACE_REMOTE_CONTACT."
    )
