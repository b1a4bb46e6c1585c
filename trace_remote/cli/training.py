"""The command `train-editor`."""

from __future__ import annotations

from argparse import Namespace

import trace_remote as tr
from trace_remote.cli import console, inputs

_OPTIONS = ("minutes", "steps", "layers", "size", "batch", "rate", "edit_weight", "tokens", "seed")


def train_editor(args: Namespace) -> int:
    if "n" in args and "facts" not in args:
        raise tr.TraceError("-n counts the requests of a file: name one with --facts, or leave it out.")
    requests = inputs.read(args, tr.read_edits)[: getattr(args, "n", None)] if "facts" in args else None
    tr.TrainedEditor.check_destination(getattr(args, "out", f"{args.method}-editor-unnamed.safetensors"))
    model = inputs.model(args, args.model, inputs.edits(args)).load()
    try:
        with console.progress_bars() as progress:
            options = inputs.given(args, *_OPTIONS)
            editor = tr.train_editor(model, args.method, requests=requests, progress=progress, **options)
    except KeyboardInterrupt:
        console.say("Stopped. Run the same command to go on from the last minute that was saved.")
        return 130
    file = editor.save(getattr(args, "out", f"{editor.label.replace('-', '-editor-')}.safetensors"))
    record = editor.training
    console.out.print(
        f"Trained for {record['steps']} steps, in {console.duration(record['seconds'])}. The editor of step "
        f"{record['kept_step']} had the lowest validation loss, and is kept.\nEditor: {file}\n"
        "Give that file to `trace-remote edit` or `evaluate` as the --method.",
        soft_wrap=True,
    )
    return 0
