"""The public sets that can be asked for by name. Each is downloaded once, into the user's cache."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from trace_remote.cache import cache_folder
from trace_remote.data.readers.tables import parse_json
from trace_remote.errors import TraceError, first_line
from trace_remote.writing import replacing

log = logging.getLogger(__name__)

PUBLISHED = ("known_1000", "counterfact")
HOME = "https://rome.baulab.info/data/dsets"


def download(name: str) -> Path:
    path = cache_folder("data", f"{name}.json")
    if path.exists():
        return path
    from trace_remote.data import web

    url = f"{os.environ.get('TRACE_REMOTE_DATA_URL', HOME).rstrip('/')}/{name}.json"
    log.info("Downloading %s.", url)
    try:
        with web.client(timeout=60) as client:
            response = web.get(client, url)
        # A login page or half a file must not stay in the cache.
        parse_json(response.content.decode())
    except (OSError, *web.ERRORS) as error:
        raise TraceError(
            f"Can't download {url} ({first_line(error)[:120]}): try again, or fetch it yourself and give its path."
        ) from error
    with replacing(path) as scratch:
        scratch.write_bytes(response.content)
    return path
