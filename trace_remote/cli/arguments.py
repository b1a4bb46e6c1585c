"""The command line's grammar. An option that is left out stays out, so that each default is the library's own."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from trace_remote.cli import values
from trace_remote.cli.ask_options import add_ask_options
from trace_remote.cli.editor_options import add_editor_options
from trace_remote.cli.evaluation_options import add_evaluation_options
from trace_remote.cli.pair_options import add_pair_options
from trace_remote.cli.training_options import add_training_options


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        from trace_remote.cli.console import printable

        self.exit(2, f"error: {printable(message)}. See `{self.prog} --help`.\n")


def _model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="the model's branch, tag or commit on the Hugging Face Hub")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the precision to compute in (default: float32 on a CPU, and the checkpoint's own on a GPU)",
    )
    add(
        "--quantize",
        choices=["nf4", "int8"],
        help="save memory by holding the weights in 4 or 8 bits, with bitsandbytes",
    )
    add(
        "--device-map",
        metavar="MAP",
        help="where to put the model: a device such as cpu or cuda:1, or auto to spread it over the GPUs, the CPU "
        "and the disk (default: one GPU if there is one)",
    )
    add(
        "--remote",
        action="store_true",
        help="run the model on NDIF's servers, with the key in the variable NDIF_API_KEY",
    )
    add(
        "--bos",
        action=argparse.BooleanOptionalAction,
        help="start each prompt with the beginning-of-sequence token (default: as the tokenizer does)",
    )
    add(
        "--module",
        dest="modules",
        type=values.name_and_value,
        action="append",
        metavar="ROLE=PATH",
        help="name a module that was not found, as in attn=self_attn; ROLE is blocks, embedding, head, attn or mlp",
    )
    add(
        "--trust-remote-code",
        action="store_true",
        help="allow the checkpoint's own Python code, and compiled kernels from the Hub, to run",
    )


def _use_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("adapters, chat and edits").add_argument
    add(
        "--adapter",
        metavar="NAME",
        help="put this PEFT adapter on the model. To use an adapter on its own base model, give it as the MODEL "
        "instead",
    )
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add(
        "--lead-in",
        action=argparse.BooleanOptionalAction,
        help="let the model say a few words of its own before the object, such as 'the city of', and add them to the "
        "prompt (default: only for questions in a chat)",
    )
    add(
        "--edit",
        dest="edits",
        action="append",
        metavar="FILE",
        help="apply this edit file to the model first; repeat the option to apply several",
    )


def _reading_options(parser: argparse.ArgumentParser, purpose: str, default: str = argparse.SUPPRESS) -> None:
    add = parser.add_argument_group("facts").add_argument
    kinds = "Give JSON, JSON Lines, CSV, TSV, xlsx or Parquet, or one of the names builtin, known_1000 and counterfact"
    add("--facts", default=default, metavar="FILE", help=f"{purpose}. {kinds}")
    add(
        "--column",
        dest="columns",
        type=values.name_and_value,
        action="append",
        metavar="FIELD=NAME",
        help="say which column holds a field, as in prompt=question. Name a nested column by its path, as in "
        "prompt=en.src",
    )
    add("--template", metavar="PROMPT", help="the prompt for rows that have none, with {} for the subject")
    add("--under", metavar="PATH", help="read only this part of each record, such as one language")
    add("--sheet", metavar="NAME", help="the sheet to read, if several sheets of a workbook hold facts")
    add("--skip-bad", action="store_true", help="list the rows that can't be read, and go on without them")


def _editing_commands(edit: argparse.ArgumentParser, evaluate: argparse.ArgumentParser) -> None:
    edit.add_argument(
        "prompt",
        nargs="?",
        default=None,
        metavar="PROMPT",
        help="the text before the object; {} may stand for the subject",
    )
    edit.add_argument("--subject", help="the words of the prompt that the fact is about")
    edit.add_argument("--new", metavar="OBJECT", help="the new object, which the edited model should say")
    edit.add_argument("--old", metavar="OBJECT", help="the true object, to be recorded with the edit")
    edit.add_argument(
        "--method",
        default="rome",
        help="the editing method: rome (the default), memit, alphaedit, ft (fine-tuning) or ft-l (fine-tuning with "
        "bounded weights); or the file of an editor from train-editor",
    )
    edit.add_argument("-n", type=values.count, help="edit only the first N requests of the file (default: all)")
    edit.add_argument(
        "--out", metavar="FILE", help="the file to save the edit in (default: METHOD-CHECKSUM.safetensors)"
    )
    edit.add_argument(
        "--export", metavar="DIR", help="also save the edited model in this folder, as an ordinary checkpoint"
    )
    _reading_options(edit, "edit the requests in this file, in the place of a PROMPT")
    add = evaluate.add_argument
    add(
        "--method",
        dest="methods",
        nargs="+",
        metavar="METHOD",
        help="score these editing methods: each request is edited, scored and undone in turn",
    )
    add("--batch", type=values.count, help="edit this many requests at once (default: 1)")
    add(
        "--generate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="have the model write text, to score its fluency. This is slow (default: yes)",
    )
    add(
        "--corpus",
        metavar="FILE",
        help="a file of paragraphs about the new objects, or wikipedia. The reference score (RS) compares the "
        "model's text with them",
    )
    add("--out", metavar="DIR", help="the folder for the report (default: STORE/evaluation-report)")
    add_evaluation_options(edit, evaluate)
    for parser in (edit, evaluate):
        add_editor_options(parser)


def _noise_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("noise").add_argument
    add(
        "--noise",
        dest="std",
        type=float,
        help="the noise's standard deviation (default: 3 times that of the embeddings of subjects)",
    )
    add("--samples", type=int, help="how many corrupted runs to average for each fact (default: 10)")
    add("--seed", type=int, help="the seed of the noise (default: 1)")
    add(
        "--shared-noise",
        dest="shared",
        action="store_true",
        help="add the same noise to every fact, as the ROME authors' code does",
    )


def _report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("report").add_argument
    add(
        "--corpus",
        metavar="FILE",
        help="a file of paragraphs about the subjects (JSON Lines, Parquet or text), or wikipedia. The objects "
        "rate is the share of a subject's top words that match a word in its paragraphs",
    )
    add("--out", metavar="DIR", help="the folder for the report (default: STORE/report)")
    add(
        "--by",
        metavar="COLUMN",
        help="compare groups of facts as if they were models: give relation, or any other column of the facts' file",
    )
    add("-k", type=values.count, help="how many of a subject's top words the objects rate looks at (default: 50)")
    add(
        "--threshold",
        type=values.cosine,
        help="the least cosine similarity at which two words match in the objects rate (default: 0.7)",
    )


def _study_options(study: argparse.ArgumentParser) -> None:
    add = study.add_argument_group("how much to measure").add_argument
    add(
        "-n",
        type=values.count,
        help="how many facts to study, of those that the model knows (default: 100, or as many as --precision or "
        "--minutes take)",
    )
    add(
        "--precision",
        type=values.positive,
        metavar="POINTS",
        help="take facts until the 95%% intervals of the mean effects reach at most this many points to either side. "
        "The study chooses the noise samples. (For the weights' precision, see --dtype)",
    )
    add(
        "--minutes",
        type=values.positive,
        help="measure for this long in all, and then write the report. What the verdict needs comes first, and the "
        "study chooses the noise samples",
    )
    study.add_argument(
        "--paper",
        action="store_true",
        help="follow the protocol of Choe et al. 2025: each model's own facts, a window of 10, the same 10 noise "
        "samples for every fact, and no beginning-of-sequence token. Other options overrule it",
    )
    study.add_argument(
        "--own-facts",
        action="store_true",
        help="study each model on the facts that it knows (default: on the facts that all the models know)",
    )
    study.add_argument(
        "--robust",
        action="store_true",
        help="also test whether the findings hold with another corruption, other scores, other windows and another"
        " first token",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trace-remote", description="See where a language model recalls a fact, and edit it.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    study = command("study", "run the controls, restoration, severing and knockout, then give a verdict and a report")
    trace = command("trace", "run causal tracing on one fact, and draw the result in the terminal")
    restore = command("restore", "causal tracing: corrupt the subject, then restore each activation in turn")
    sever = command("sever", "restore the subject's hidden state while its attention or MLP outputs stay corrupted")
    knockout = command(
        "knockout", "zero the subject's attention or MLP outputs, and record which tokens its final state favours"
    )
    heads = command("heads", "restore each attention head, and zero each one, then write a report")
    edges = command(
        "edges", "stop the last token attending to the subject, to the other tokens or to itself, then write a report"
    )
    lens = command("lens", "record which tokens the subject's state favours after each layer, then write a report")
    runs = (study, restore, sever, knockout, heads, edges, lens)
    pairs = command("pairs", "patch between two prompts, by block, head, path or neuron, then write a report")
    add_pair_options(pairs)
    _reading_options(
        pairs, "in the place of --pairs: make pairs of the facts that the model knows, by swapping subjects"
    )
    pairs.add_argument(
        "-n", type=values.count, help="use only the first N pairs (default: all), or N facts (default: 100)"
    )
    report = command("report", "write figures and an HTML page from stored results")
    listing = command("list", "show the runs in a store, and the settings in which they differ")
    export = command("export", "write stored results as one CSV file or one netCDF file")
    edit = command("edit", "change facts in a model, check the edit, and save it as a small file")
    evaluate = command("evaluate", "score a model, an edit or an editing method with CounterFact's measures")
    ask = command("ask", "let a model continue prompts, before and after an edit")
    train = command("train-editor", "train MEND or KnowledgeEditor for a model, and save it as a file")
    consistency = command("consistency", "see whether a model gives the same answer to every wording of a fact")
    check = command("check", "show a model's layout and a study's cost, without downloading its weights")

    for run in runs:
        run.add_argument(
            "models",
            nargs="+",
            metavar="MODEL",
            help="a model's name on the Hugging Face Hub, or its folder. Add @REVISION for one of its checkpoints, or "
            "+chat for its chat form",
        )
        run.add_argument(
            "--shard",
            metavar="I/N",
            help="be process I of N that share the store, and do only every N-th fact (default: as torchrun sets it)",
        )
        run.add_argument(
            "--keep-copies",
            action="store_true",
            help="also use facts whose object stands in the prompt, where the model can copy it",
        )
        run.add_argument("--keep-unknown", action="store_true", help="use every fact, known to the model or not")
    for single in (trace, edit, evaluate, consistency, ask, train):
        single.add_argument("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    for reading in (*runs, evaluate, consistency):
        _reading_options(reading, "the facts to use (default: builtin)", "builtin")
    _editing_commands(edit, evaluate)
    add_ask_options(ask)
    add_training_options(train)
    _reading_options(train, "train on the edit requests in this file (default: on text that the model writes)")
    for scoring in (evaluate, consistency):
        scoring.add_argument(
            "-n", type=values.count, default=100, help="use the first N facts of the file (default: 100)"
        )
    export.add_argument("file", metavar="FILE", help="the file to write; its name must end in .csv or .nc")
    export.add_argument(
        "--experiment",
        dest="experiments",
        action="append",
        metavar="NAME",
        help="export only this experiment; repeat the option for several (default: all)",
    )
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    trace.add_argument("prompt", metavar="PROMPT", help="the text before the object; {} may stand for the subject")
    trace.add_argument("--subject", required=True, help="the words of the prompt that the fact is about")
    trace.add_argument("--object", help="the answer to trace (default: the model's own next token)")
    check.add_argument(
        "model",
        nargs="?",
        default=None,
        metavar="MODEL",
        help="a model's name on the Hugging Face Hub, or its folder. Without it, --remote checks only the server",
    )
    _study_options(study)
    for counted in (*runs[1:], check):
        counted.add_argument(
            "-n",
            type=values.count,
            default=100,
            help="how many facts to study, of those that the model knows (default: 100)",
        )
    for stored in (*runs, pairs, report, listing, export, evaluate, consistency):
        stored.add_argument(
            "--store", default="store", metavar="DIR", help="the folder that holds the results (default: store)"
        )
    for reader in (report, listing, export):
        reader.add_argument(
            "--where",
            type=values.name_and_value,
            action="append",
            metavar="NAME=VALUE",
            help="use only the runs with this model, run id or setting, as in window=10; the option may be repeated",
        )
    _reading_options(report, "report only on the facts in this file (default: all that are stored)")

    for restoring in (study, trace, restore):
        restoring.add_argument(
            "--window",
            type=lambda text: text if text == "fifth" else values.count(text),
            help="how many layers of attention or MLP to restore together, or 'fifth' for a fifth of the model's "
            "layers (default: fifth)",
        )
    for restoring in (study, restore):
        restoring.add_argument(
            "--positions",
            choices=["all", "subject_last"],
            help="restore every token, or only the subject's last, which is quicker (default: all)",
        )
        restoring.add_argument(
            "--direct",
            action="store_true",
            help="also measure direct effects, by corrupting each activation alone in the clean run. This doubles the "
            "cost",
        )
    sever.add_argument(
        "--layers",
        type=int,
        nargs="+",
        metavar="LAYER",
        help="keep the outputs corrupted in only these layers (default: all)",
    )
    knockout.add_argument("--span", type=int, help="how many layers to zero together (default: 5)")
    knockout.add_argument(
        "--positions",
        choices=["subject_last", "all"],
        help="zero at the subject's last token, or at every token (default: subject_last)",
    )
    knockout.add_argument(
        "--readout",
        choices=["subject_last", "last"],
        help="read the final state of the subject's last token, or of the prompt's last (default: subject_last)",
    )
    places = ["subject_last", "subject", "last", "all"]
    heads.add_argument(
        "--positions",
        choices=places,
        help="patch a head at the subject's last token, the whole subject, the prompt's last token or every token "
        "(default: subject_last)",
    )
    heads.add_argument(
        "--window", type=int, help="patch the heads of one number in this many layers together (default: 1)"
    )
    edges.add_argument("--window", type=int, help="block attention in this many layers together (default: 9)")
    lens.add_argument("--top", type=values.count, help="how many tokens to record for each layer (default: 20)")
    lens.add_argument(
        "--position",
        type=values.token,
        help="whose state to read: subject_last (the default), last, a token's index, or all",
    )
    for closer in (heads, edges, lens):
        closer.add_argument("--out", metavar="DIR", help="the folder for the report (default: STORE/COMMAND-report)")

    for sweeping in (restore, sever, heads):
        add = sweeping.add_argument_group("what is measured").add_argument
        add(
            "--corruption",
            choices=["noise", "swap"],
            help="add noise to the subject (the default), or swap it for other subjects of the same relation in the "
            "file",
        )
        add(
            "--score",
            choices=["probability", "log_probability", "logit_difference"],
            help="measure the object's probability (the default), its logarithm, or how far its logit lies above a "
            "rival object's",
        )
        add(
            "--direction",
            choices=["denoise", "noise"],
            help="write clean activations into the corrupted run (denoise, the default), or corrupted activations into"
            " the clean run (noise)",
        )
    for noisy in (study, trace, restore, sever, heads):
        _noise_options(noisy)
    for loading in (*runs, pairs, trace, edit, evaluate, consistency, ask, train, check):
        _model_options(loading)
        if loading is not check:
            _use_options(loading)
    for reporting in (study, report):
        _report_options(reporting)
    return parser
