"""The command line's grammar. An option that is left out stays out, so that each default is the library's own."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from trace_remote.cli.editor_options import add_editor_options


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        from trace_remote.cli.console import printable

        self.exit(2, f"error: {printable(message)}. See `{self.prog} --help`.\n")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def _cosine(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"give a number above 0 and up to 1, not {text!r}")
    return float(text)


def _model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU, else the checkpoint's")
    add("--quantize", choices=["nf4", "int8"], help="through bitsandbytes")
    add("--device-map", metavar="MAP", help="cpu, cuda:1, or auto to spread and offload (default: one GPU if any)")
    add("--remote", action="store_true", help="run on NDIF; the key is NDIF_API_KEY")
    add("--bos", action=argparse.BooleanOptionalAction, help="beginning-of-sequence token (default: the tokenizer's)")
    add("--module", dest="modules", type=_pair, action="append", metavar="ROLE=PATH", help="name a module yourself")
    add("--trust-remote-code", action="store_true", help="let the checkpoint's own code, and kernels from the Hub, run")


def _use_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model's state").add_argument
    add("--adapter", metavar="NAME", help="put this PEFT adapter on the model; or name the adapter as the MODEL")
    add("--chat", action="store_true", help="put prompts in the model's chat template")
    add("--edit", dest="edits", action="append", metavar="FILE", help="apply this edit; repeat it to stack several")


def _reading_options(parser: argparse.ArgumentParser, default: str = argparse.SUPPRESS, note: str = "") -> None:
    add = parser.add_argument_group("facts").add_argument
    kinds = "JSON, JSON Lines, CSV, TSV, xlsx or Parquet; or builtin, known_1000 or counterfact"
    add("--facts", default=default, metavar="FILE", help=f"{kinds} ({note or f'default: {default}'})")
    add(
        "--column",
        dest="columns",
        type=_pair,
        action="append",
        metavar="FIELD=NAME",
        help="as in prompt=question; a nested field by its path, as in prompt=en.src",
    )
    add("--template", metavar="PROMPT", help="the prompt for rows that have none, with {} for the subject")
    add("--under", metavar="PATH", help="read only this part of each record, such as one language")
    add("--sheet", metavar="NAME", help="which sheet of a workbook")
    add("--skip-bad", action="store_true", help="name bad rows and go on without them")


def _editing_commands(edit: argparse.ArgumentParser, evaluate: argparse.ArgumentParser) -> None:
    edit.add_argument("prompt", nargs="?", default=None, metavar="PROMPT", help="{} may stand for the subject")
    edit.add_argument("--subject")
    edit.add_argument("--new", metavar="OBJECT", help="what the model should say")
    edit.add_argument("--old", metavar="OBJECT", help="the true object, for the record")
    edit.add_argument("--method", default="rome", help="rome (the default), memit, ft or ft-l")
    edit.add_argument("-n", type=_count, help="only the file's first requests (default: all)")
    edit.add_argument("--out", metavar="FILE", help="default: METHOD-CHECKSUM.safetensors")
    edit.add_argument("--export", metavar="DIR", help="also save the edited model as an ordinary checkpoint")
    _reading_options(edit, note="edit requests, in the place of a prompt")
    add = evaluate.add_argument
    add("--method", dest="methods", nargs="+", metavar="METHOD", help="edit, score and undo each request in turn")
    add("--batch", type=_count, help="edit this many requests at once (default: 1)")
    add("--generate", action=argparse.BooleanOptionalAction, default=True, help="sample text for fluency (slow)")
    add("--corpus", metavar="FILE", help="paragraphs about the new objects, or wikipedia, for RS")
    add("--out", metavar="DIR", help="for the report (default: STORE/evaluation-report)")
    for parser in (edit, evaluate):
        add_editor_options(parser)


def _noise_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("noise").add_argument
    add("--noise", dest="std", type=float, help="its std (default: 3 sigma of the embeddings)")
    add("--samples", type=int, help="draws for each fact (default: 10)")
    add("--seed", type=int, help="default: 1")
    add("--shared-noise", dest="shared", action="store_true", help="the same draws for every fact, as in ROME")


def _report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("report").add_argument
    add("--corpus", metavar="FILE", help="paragraphs for the objects rate (JSON Lines, Parquet, text), or wikipedia")
    add("--out", metavar="DIR", help="default: STORE/report")
    add("-k", type=_count, help="top tokens that count towards the objects rate (default: 50)")
    add("--threshold", type=_cosine, help="cosine similarity that counts as a match (default: 0.7)")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trace-remote", description="See where a language model recalls a fact, and edit it.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    study = command("study", "run the three experiments, then write the report")
    trace = command("trace", "trace one fact and draw it in the terminal")
    restore = command("restore", "corrupt the subject and restore each state")
    sever = command("sever", "restore the subject's state with attention or the MLP pinned")
    knockout = command("knockout", "zero attention or the MLP and keep the top tokens")
    heads = command("heads", "restore and zero each attention head, then write their report")
    edges = command("edges", "stop the last token attending to the subject or the rest, then write the report")
    lens = command("lens", "read the subject's top tokens after each layer, then write the report")
    runs = (study, restore, sever, knockout, heads, edges, lens)
    report = command("report", "write figures and an HTML page from stored results")
    listing = command("list", "show the runs in a store")
    export = command("export", "write stored results as one tidy CSV file or one netCDF file")
    edit = command("edit", "change facts, check the change, and save it as a small file")
    evaluate = command("evaluate", "score a model, an edit or an editing method as CounterFact does")
    consistency = command("consistency", "see whether a model gives one answer to all the wordings of a fact")
    check = command("check", "show a model's layout and a study's cost, without downloading its weights")

    for run in runs:
        run.add_argument("models", nargs="+", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
        run.add_argument("--shard", metavar="I/N", help="do only this share of the facts")
        run.add_argument("--keep-copies", action="store_true", help="also use facts whose object stands in the prompt")
    for single in (trace, edit, evaluate, consistency):
        single.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    for reading in (*runs, evaluate, consistency):
        _reading_options(reading, "builtin")
    _editing_commands(edit, evaluate)
    for scoring in (evaluate, consistency):
        scoring.add_argument("-n", type=_count, default=100, help="how many of the file's facts (default: 100)")
    export.add_argument("file", metavar="FILE", help="a name that ends in .csv or .nc")
    export.add_argument("--experiment", dest="experiments", action="append", metavar="NAME", help="default: all")
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    trace.add_argument("prompt", metavar="PROMPT", help="the text before the object; {} may stand for the subject")
    trace.add_argument("--subject", required=True)
    trace.add_argument("--object", help="default: the model's own answer")
    check.add_argument("model", nargs="?", default=None, metavar="MODEL")
    for counted in (*runs, check):
        counted.add_argument("-n", type=_count, default=100, help="how many known facts (default: 100)")
    for stored in (*runs, report, listing, export, evaluate, consistency):
        stored.add_argument("--store", default="store", metavar="DIR", help="default: store")
    for reader in (report, listing, export):
        reader.add_argument(
            "--where", type=_pair, action="append", metavar="NAME=VALUE", help="choose by model, run or setting"
        )
    _reading_options(report, note="only these; default: all that are stored")

    for restoring in (study, trace, restore):
        restoring.add_argument(
            "--window",
            type=lambda text: text if text == "fifth" else _count(text),
            help="attention or MLP layers restored together, or 'fifth' (default: 10; a fifth in a study of several)",
        )
    study.add_argument(
        "--own-facts", action="store_true", help="give each model its own facts, not those that all know"
    )
    study.add_argument(
        "--robust", action="store_true", help="also try other corruption, scores, windows and first token"
    )
    for restoring in (study, restore):
        restoring.add_argument("--positions", choices=["all", "subject_last"], help="tokens to restore (default: all)")
        restoring.add_argument("--direct", action="store_true", help="also measure direct effects; doubles the cost")
    sever.add_argument("--layers", type=int, nargs="+", metavar="LAYER", help="pin only these (default: all)")
    knockout.add_argument("--span", type=int, help="layers zeroed together (default: 5)")
    knockout.add_argument("--positions", choices=["subject_last", "all"], help="where to zero (default: subject_last)")
    knockout.add_argument("--readout", choices=["subject_last", "last"], help="token to read (default: subject_last)")
    places = ["subject_last", "subject", "last", "all"]
    heads.add_argument("--positions", choices=places, help="where a head is patched (default: subject_last)")
    heads.add_argument("--window", type=int, help="layers in which it is patched together (default: 1)")
    edges.add_argument("--window", type=int, help="layers cut together (default: 9)")
    lens.add_argument("--top", type=_count, help="tokens to keep (default: 20)")
    for closer in (heads, edges, lens):
        closer.add_argument("--out", metavar="DIR", help="for the report (default: STORE/COMMAND-report)")

    for sweeping in (restore, sever, heads):
        add = sweeping.add_argument_group("what is measured").add_argument
        add(
            "--corruption",
            choices=["noise", "swap"],
            help="add noise to the subject (the default), or swap it for others of its relation in the file",
        )
        add(
            "--score",
            choices=["probability", "log_probability", "logit_difference"],
            help="what to read about the object (default: probability)",
        )
        add(
            "--direction",
            choices=["denoise", "noise"],
            help="write clean values into the corrupted run (denoise, the default), or the reverse",
        )
    for noisy in (study, trace, restore, sever, heads):
        _noise_options(noisy)
    for loading in (*runs, trace, edit, evaluate, consistency, check):
        _model_options(loading)
        if loading is not check:
            _use_options(loading)
    for reporting in (study, report):
        _report_options(reporting)
    return parser
