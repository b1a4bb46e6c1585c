"""From a run's stored settings to the options of the command that makes such a run."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

Option = tuple[str, ...]
"""A flag and its values."""

DEFAULT_NOISE = "3 sigma of subjects 649773c4"
"""How a run records the noise that the bundled subjects set."""
_RECORDS = (
    *("experiment", "revision", "weights", "tokenizer", "devices", "path", "versions", "server_versions", "sandboxed"),
    *("noise_std", "rule", "pool", "rivals", "answer_tokens", "adapter", "controls", "terms", "token_inputs"),
)
"""What a run notes of its circumstances, or works out itself, and no option chooses."""
_UNSAID: dict[str, Any] = {
    **{"backend": "local", "quantize": "none", "modules": "found", "shared": False, "direct": False, "layers": "all"},
    **{"noise": DEFAULT_NOISE, "seed": 1, "span": 5, "readout": "subject_last", "head_positions": "subject_last"},
    **{"generate": True, "check": True, "key": "fitted", "statistics": "none", "swaps": 5},
    **{"restoration.positions": "all", "knockout.positions": "subject_last", "knockout.top": 500},
}
"""The values that a command has without a word."""
_WITH_A_VALUE = {
    **{name: f"--{name}" for name in ("window", "positions", "noise", "samples", "seed", "layers", "span", "readout")},
    **{name: f"--{name}" for name in ("corruption", "score", "direction", "method", "strength", "key")},
    **{"head_positions": "--positions", "head_window": "--window", "edge_window": "--window", "lens.top": "--top"},
    "module": "--in",
}
_SWITCHES = {
    **{"shared": "--shared-noise", "direct": "--direct", "generate": "--no-generate", "check": "--no-check"},
    **{"probe": "--probe", "keep_copies": "--keep-copies", "keep_unknown": "--keep-unknown"},
}


@dataclass
class Flags:
    """What says one run on the command line."""

    model: str
    commit: str = ""
    """To pin the model to, if its name leaves that open."""
    loading: list[Option] = field(default_factory=list)
    fitting: dict[str, Option] = field(default_factory=dict)
    """The precision and the first token, in which the models of one command may differ by default."""
    own: list[Option] = field(default_factory=list)
    """Of the experiment."""
    unsaid: list[str] = field(default_factory=list)
    """The settings that no option says."""


def flags_of(experiment: str, label: str, settings: dict[str, Any]) -> Flags:
    left = {
        name: value
        for name, value in settings.items()
        if name not in _RECORDS and value != _UNSAID.get(f"{experiment}.{name}", _UNSAID.get(name))
    }
    flags = _model_flags(label.rpartition(" + ")[0] if "method" in settings else label, settings, left)
    if isinstance(left.get("noise"), str):  # set by other subjects than the bundled ones
        left["noise"] = settings["noise_std"]
    if experiment.startswith("variation_"):
        left.pop("score", None)
    for name, value in left.items():
        flag = _WITH_A_VALUE.get(f"{experiment}.{name}", _WITH_A_VALUE.get(name))
        if flag and value != "top_tokens" and not (name == "score" and isinstance(value, list)):
            flags.own.append((flag, *map(str, value if isinstance(value, list) else [value])))
        elif name in _SWITCHES:
            flags.own.append((_SWITCHES[name],))
        elif "method" in settings and (option := _editor_option(name, value)):
            flags.own.append(option)
        else:
            flags.unsaid.append(name)
    return flags


def _model_flags(label: str, settings: dict[str, Any], left: dict[str, Any]) -> Flags:
    """Takes what it says out of `left`."""
    edits = [edit for edit in left.pop("edits", "").split(", ") if edit]
    name = label.removesuffix("".join(f" + {edit}" for edit in edits))
    name = re.sub(r" on base@\w+| \+ adapter \w+", "", name)  # a store adds these to tell forms of a model apart
    commit = settings.get("revision", "")
    name = name.replace(f"@{commit[:7]}", "") if commit and commit not in name else name
    name, _, adapter = name.partition(" + ") if "adapter" in settings else (name, "", "")
    is_open = "adapter" not in settings and "@" not in name  # beside an adapter, the commit is its base's
    flags = Flags(name, commit * is_open, [("--adapter", adapter)] if adapter else [])
    dtype, quantize, bos, is_chat = (left.pop(setting, None) for setting in ("dtype", "quantize", "bos", "chat"))
    if left.pop("backend", None):  # the server chooses how it holds a model
        flags.loading.append(("--remote",))
    else:
        flags.loading += [("--quantize", quantize)] if quantize else []
        flags.fitting |= {"dtype": ("--dtype", dtype)} if dtype else {}
    if not is_chat:
        flags.fitting["bos"] = ("--bos" if bos else "--no-bos",)
    elif not name.endswith("+chat"):
        flags.loading.append(("--chat",))
    if lead_in := {"all": "--lead-in", "off": "--no-lead-in"}.get(left.pop("lead_in", "")):
        flags.loading.append((lead_in,))
    flags.loading += [("--module", named) for named in left.pop("modules", "").split(", ") if named]
    flags.loading += [("--edit", f"{edit}.safetensors") for edit in edits]
    return flags


def _editor_option(name: str, value: Any) -> Option | None:
    if name == "edited_layers":
        return "--layer", str(value[-1])
    if name == "statistics":
        return ("--tokens", own[1]) if (own := re.fullmatch(r"own-(\d+)", value)) else None
    is_of_the_model = name in ("state", "attention", "edited_weights", "variant")
    return None if is_of_the_model or name in ("batches", "code", "options") else ("--set", f"{name}={value!r}")
