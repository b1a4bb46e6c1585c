"""The `trace-remote` command: arguments, progress bars and errors. Nothing else in the package prints."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from trace_remote.cli.arguments import build_parser
from trace_remote.errors import TraceError


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    # Read by the libraries when they are imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # No stored file is ever written twice, so HDF5's locks guard nothing, and some file systems have none.
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from trace_remote.cli import commands, console

    try:
        with console.showing_warnings():
            return commands.BY_NAME[args.command](args)
    except TraceError as error:
        console.fail(error)
        return 1
    except KeyboardInterrupt:
        console.say("Stopped." + " Finished facts are stored: run the same command to go on." * ("store" in args))
        return 130
