"""The commands that repeat the runs in a report, rebuilt from what the store holds, and what they can't say."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from trace_remote.report.flags import Flags, Option, flags_of
from trace_remote.report.runs import RunInView
from trace_remote.report.setting_names import experiment_name, setting_name

_VERBS = {
    **{"restoration": "restore", "severing": "sever", "knockout": "knockout", "lens": "lens"},
    **{"head_restoration": "heads", "head_knockout": "heads", "edge_knockout": "edges"},
    **{"evaluation": "evaluate", "consistency": "consistency"},
}
_OF_ONE_MODEL = ("evaluate", "consistency")
_WITH_A_REPORT = ("study", "heads", "edges", "lens", "evaluate")
_CORE = ("restoration", "severing", "knockout")
_ONLY_IN_A_STUDY = ("controls", "variation_noise", "variation_swap", "variation_bos")
_NOISE = ("--noise", "--samples", "--seed", "--shared-noise")
_NAMED_FACTS = ("builtin", "known_1000", "counterfact")


@dataclass(frozen=True)
class _Command:
    verb: str
    models: tuple[Flags, ...]
    options: tuple[Option, ...]
    facts: frozenset[str]

    def words(self, notes: list[str]) -> list[str]:
        options = [*self.options, *self.models[0].loading]
        for setting in ("dtype", "bos"):
            said = {model.fitting.get(setting) for model in self.models}
            if len(said) == 1:
                options += filter(None, said)
            elif len(said - {None}) > 1:
                notes.append(f"The models differ in “{setting_name(setting)}”, which is left to each one's default.")
        first, *others = self.models
        names = [_pinned(model) for model in self.models] if others else [first.model]
        options += [("--revision", first.commit)] if first.commit and not others else []
        return [self.verb, *names, *words_of(options)]


def _pinned(model: Flags) -> str:
    name = model.model.removesuffix("+chat")
    return f"{name}@{model.commit}{model.model.removeprefix(name)}" if model.commit else model.model


def words_of(options: Iterable[Option]) -> list[str]:
    """A value that starts with a dash would be read as a flag."""
    return [
        word for option in options for word in (["=".join(option)] if option[1:2] and option[1][:1] == "-" else option)
    ]


def repeat_section(runs: Sequence[RunInView], reporting: Sequence[Option]) -> dict[str, list[str]]:
    """`commands`, quoted for a shell, and `notes` on where they fall short. `reporting` are the report's options."""
    notes: list[str] = []
    if grouped := [run for run in runs if "group" in run.results.coords]:
        runs, reporting = _ungrouped(runs), [*reporting, ("--by", _column(grouped, notes))]
    commands = []
    for model in dict.fromkeys(run.model for run in runs):
        commands += _commands({run.experiment: run for run in runs if run.model == model}, notes)
    commands = _joined(commands)
    for command in commands:
        notes += _on_facts(command, runs)
    lines = [command.words(notes) for command in commands]
    if len(commands) == 1 and commands[0].verb in _WITH_A_REPORT and (commands[0].verb == "study" or not reporting):
        lines[0] += words_of(reporting)
    elif commands:
        facts = [option for option in commands[0].options if option[0] == "--facts" and grouped]
        lines.append(["report", *words_of([*reporting, *facts])])
    return {"commands": [shlex.join(["trace-remote", *line]) for line in lines], "notes": list(dict.fromkeys(notes))}


def _ungrouped(runs: Sequence[RunInView]) -> list[RunInView]:
    """Each model's run, from its groups of facts. Paired facts share an id there, so facts go by their words."""
    joined: dict[tuple[str, str], RunInView] = {}
    for run in runs:
        model, kept = run.results.model_name.item(), run.results.sel(prompt=list(run.facts))
        facts = frozenset(map(" → ".join, zip(kept.text.values, kept.object.values, strict=True)))
        earlier = joined.get((run.experiment, model), replace(run, model=model, facts=frozenset()))
        joined[run.experiment, model] = replace(
            earlier, facts=earlier.facts | facts, sources=earlier.sources | run.sources
        )
    return list(joined.values())


def _column(runs: Sequence[RunInView], notes: list[str]) -> str:
    notes.append("-n counts the facts in the groups shown. If any were left out, the command may take other facts.")
    if name := runs[0].results.attrs.get("grouped_by"):
        return name
    for column in ("relation", "subject", "object"):
        if all((run.results[column] == run.results.group).all() for run in runs):
            return column
    notes.append("The results do not record how the facts were grouped: name that column in the place of COLUMN.")
    return "COLUMN"


def _commands(runs: dict[str, RunInView], notes: list[str]) -> list[_Command]:
    """For one model's runs."""
    flags = {name: flags_of(name, run.model, run.settings) for name, run in runs.items()}
    for name, run in runs.items():
        notes += _on_run(run, flags[name])
    keeping = flags.pop("selection").own if "selection" in flags else []

    def command(verb: str, names: Sequence[str], own: Iterable[Option]) -> _Command:
        largest = max((runs[name] for name in names), key=lambda run: len(run.facts))
        facts = ("--facts", min(largest.sources or {"FILE"})), ("-n", str(len(largest.facts)))
        options = (*facts, *own, *(() if verb in _OF_ONE_MODEL else keeping))
        return _Command(verb, (flags[names[0]],), options, largest.facts)

    commands = []
    if studied := _in_a_study(flags):
        own = dict.fromkeys(option for name in studied for option in flags[name].own)
        robust = [("--robust",)] if any(name.startswith("variation_") for name in studied) else []
        commands.append(command("study", studied, [*own, *robust]))
        if len({runs[name].facts for name in studied}) > 1:
            notes.append("Some experiments here have fewer facts than others. The command gives them all the same.")
    for name in flags.keys() - studied - _VERBS.keys():
        notes.append(f"No command runs “{experiment_name(name)}” as it was run here: that takes Python.")
    restored = flags.get("head_restoration")
    for name in filter(flags.__contains__, _VERBS):
        is_run_too = name == "head_knockout" and restored and set(flags[name].own) <= set(restored.own)
        if name not in studied and not is_run_too:
            commands.append(command(_VERBS[name], [name], flags[name].own))
            if studied and name in _CORE:
                notes.append(f"The study runs a {name} too, with other settings: give the report --where to choose.")
    return commands


def _in_a_study(flags: dict[str, Flags]) -> list[str]:
    """The experiments that one `study` runs as they were run here; none, if single commands say them better."""
    present = [name for name in (*_ONLY_IN_A_STUDY[:2], *_CORE, *_ONLY_IN_A_STUDY[2:]) if name in flags]
    if not present:
        return []
    first = flags[present[0]]
    noise = {option for option in first.own if option[0] in _NOISE}

    def fits(name: str) -> bool:
        free = ("--window", "--positions", "--direct") if name == "restoration" else ()
        fixed = {option for option in flags[name].own if option[0] not in free}
        is_same_model = (flags[name].loading, flags[name].fitting) == (first.loading, first.fitting)
        return is_same_model and fixed == (set() if name in ("knockout", "variation_swap") else noise)

    fitting = list(filter(fits, present))
    return fitting if set(fitting) >= set(_CORE) or set(fitting) & set(_ONLY_IN_A_STUDY) else []


def _joined(commands: list[_Command]) -> list[_Command]:
    """Models that share their facts go in one study, and then those that differ in nothing but their facts."""
    for is_shared in (True, False):
        groups: dict[object, list[_Command]] = {}
        for index, command in enumerate(commands):
            first = command.models[0]
            alike = command.facts if is_shared else tuple(first.fitting.values())
            can_join = command.verb == "study" if is_shared else command.verb not in _OF_ONE_MODEL
            key = (command.verb, command.options, tuple(first.loading), alike)
            groups.setdefault(key if can_join and len(command.models) == 1 else index, []).append(command)
        commands = []
        for first_command, *others in groups.values():
            own = [("--own-facts",)] if others and not is_shared and first_command.verb == "study" else []
            models = (*first_command.models, *(other.models[0] for other in others))
            commands.append(replace(first_command, models=models, options=(*first_command.options, *own)))
    return commands


def _on_run(run: RunInView, flags: Flags) -> list[str]:
    notes = [f"No option says “{setting_name(name)}”, which {run.model} was run with." for name in flags.unsaid]
    if not run.settings.get("revision"):
        notes.append(
            f"{flags.model} did not come from the Hugging Face Hub: the command needs its checkpoint's folder."
        )
    if "adapter" in run.settings:
        notes.append("The command takes the adapter and its base model as they are today: compare their checksums.")
    if "edits" in run.settings:
        notes.append("The edit files are called by their default names here: give the names that you saved them under.")
    if run.settings.get("backend") == "ndif":
        notes.append("--remote needs your own key for NDIF, in the variable NDIF_API_KEY.")
    if "pool" in run.settings or "rivals" in run.settings:
        notes.append("Swapped subjects and rival objects are drawn from the whole file of facts.")
    if len(run.sources) > 1:
        notes.append(f"The facts came from {', '.join(sorted(run.sources))}, and a command takes one file: join them.")
    elif not run.sources:
        notes.append("The facts were given in Python: write them to a file, and name that in the place of FILE.")
    elif (source := min(run.sources)) not in _NAMED_FACTS:
        notes.append(f"The store does not record the folder of {source}, or options such as --column that read it.")
    return notes


def _on_facts(command: _Command, runs: Sequence[RunInView]) -> list[str]:
    """A command takes the first facts that its models know, and a run may have had others."""
    if command.verb in _OF_ONE_MODEL:
        return ["-n takes the first rows of the file."]
    known = [run.facts for run in runs if run.experiment == "selection"]
    if len(command.models) > 1 and command.verb == "study" and known:
        return []
    if command.facts in known:
        return []
    return ["The command takes the first facts that a model knows, and the store does not show that these were those."]
