"""A polite HTTP client: it says who it is, and waits as long as it is told to before it tries again."""

from __future__ import annotations

import os
from importlib.metadata import version

import requests
from urllib3.util import Retry

RETRY = Retry(total=5, connect=1, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), retry_after_max=120)


def session() -> requests.Session:
    web = requests.Session()
    contact = os.environ.get("TRACE_REMOTE_CONTACT") or "a research tool; its user set no TRACE_REMOTE_CONTACT"
    web.headers["User-Agent"] = f"trace-remote/{version('trace-remote')} ({contact}) requests/{requests.__version__}"
    for scheme in ("http://", "https://"):
        web.mount(scheme, requests.adapters.HTTPAdapter(max_retries=RETRY))
    return web
