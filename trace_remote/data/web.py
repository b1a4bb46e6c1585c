"""A polite HTTP client: it says who it is, and waits as long as it is told to before it tries again."""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from importlib.metadata import version

import httpx

WAITS = (0, 2, 4, 8, 16)
"""The seconds before each further try, unless the server names its own."""
LONGEST_WAIT = 120
BUSY = (429, 500, 502, 503, 504)
NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout)
ERRORS = (httpx.HTTPError, httpx.InvalidURL, ValueError)
"""What fetching an address and decoding its answer can raise."""


def client(timeout: float) -> httpx.Client:
    contact = os.environ.get("TRACE_REMOTE_CONTACT") or "a research tool; its user set no TRACE_REMOTE_CONTACT"
    agent = f"trace-remote/{version('trace-remote')} ({contact}) httpx/{httpx.__version__}"
    return httpx.Client(headers={b"User-Agent": agent.encode()}, timeout=timeout, follow_redirects=True)


def get(web: httpx.Client, url: str | httpx.URL) -> httpx.Response:
    """A successful answer. A server that is busy or silent gets five more tries, and one that is out of reach one."""
    waits, was_unreachable = list(WAITS), False
    while True:
        try:
            response = web.send(web.build_request("GET", url), stream=True)
        except (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError) as error:
            if not waits or (was_unreachable and isinstance(error, NO_CONNECTION)):
                raise
            was_unreachable |= isinstance(error, NO_CONNECTION)
            time.sleep(waits.pop(0))
            continue
        with closing(response):
            if response.status_code not in BUSY or not waits:
                response.raise_for_status().read()
                return response
        time.sleep(retry_after(response, waits.pop(0)))


def retry_after(response: httpx.Response, default: float) -> float:
    """The seconds that the server asks us to wait, which it may give as a number or as a date."""
    asked, seconds = response.headers.get("Retry-After", "").strip(), default
    with suppress(ValueError):
        seconds = int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
    return min(max(seconds, 0), LONGEST_WAIT)
