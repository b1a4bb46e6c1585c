"""Stored settings and experiments, in a reader's words."""

from __future__ import annotations

from typing import Any

from trace_remote.analysis.measure import CORRUPTIONS, SCORES
from trace_remote.layer_names import window_described
from trace_remote.windows import FIFTH, window_size

_EXPERIMENTS = {
    "selection": "the choice of facts",
    "controls": "the controls",
    "head_restoration": "restoration of heads",
    "head_knockout": "knockout of heads",
    "edge_knockout": "knockout of edges",
    "lens": "the subject's top tokens",
    "evaluation": "the scoring of edits",
    "variation_noise": "the check of other windows and scores",
    "variation_swap": "the check with swapped subjects",
    "variation_bos": "the check with the first token switched",
}
_NAMES = {
    "revision": "Commit of the checkpoint",
    "backend": "Run on",
    "weights": "Checksum of the weights",
    "dtype": "Precision",
    "quantize": "Quantisation",
    "tokenizer": "Checksum of the tokenizer",
    "bos": "Beginning-of-sequence token",
    "modules": "Names of the modules",
    "terms": "Terms that the blocks add",
    "token_inputs": "Each block gets its own input for each token",
    "chat": "Chat template",
    "lead_in": "Words of the model's own allowed before the object",
    "variant": "A state of the model that its settings don't show",
    "controls": "The controls too",
    "adapter": "Checksum of the adapter",
    "attention": "Implementation of attention",
    "state": "Hooks or changed modules",
    "edits": "Edits in force",
    "edited_weights": "Weights changed under an edit",
    **dict.fromkeys(("positions", "head_positions"), "Tokens patched"),
    **dict.fromkeys(("window", "head_window", "edge_window", "span"), "Each cell covers"),
    "direct": "Direct effects too",
    "layers": "Layers severed",
    "readout": "Token that is read",
    "top": "Top tokens kept",
    "noise": "Size of the noise",
    "noise_std": "Standard deviation of the noise",
    "samples": "Corrupted runs for each fact",
    "seed": "Seed of the noise",
    "shared": "The same noise for every fact",
    "corruption": "Subject corrupted with",
    "direction": "Direction of the patch",
    "swaps": "Subjects swapped in for each fact",
    "pool": "Checksum of the facts that others are drawn from",
    "rivals": "Checksum of the facts that rival objects are drawn from",
    "rule": "A fact is known if it is",
    "keep_copies": "Facts kept whose object stands in the prompt",
    "keep_unknown": "Facts kept that the model does not know",
    "generate": "Text generated, to score fluency",
    "method": "Editing method",
    "editor": "Checksum of the trained editor",
    "module": "Module edited",
    "edited_layers": "Layers edited",
    "statistics": "Text for the key statistics",
    "key": "How the key is found",
    "check": "Edits checked, and retried or refused",
    "probe": "Other subjects probed",
    "batches": "Checksum of the batches of requests",
    "answer_tokens": "Most tokens in an answer",
    "code": "Checksum of the user's own code",
    "tokens": "Tokens patched",
    "parts": "Parts of each head",
    "to": "Where the paths lead",
    "part": "Part of the receiving heads",
    "points": "Points at which the gradient is taken",
    "heads_per_key": "Heads that share a key and a value",
    "devices": "Device",
    "path": "How passes are laid out",
    "versions": "Software",
    "server_versions": "Software on the server",
    "sandboxed": "In the server's sandbox",
}
TOKENS = {
    "all": "every token",
    "subject_last": "the last subject token",
    "subject": "the subject's tokens",
    "last": "the last token",
}
_VALUES: dict[str, dict[str, str]] = {
    **dict.fromkeys(("positions", "head_positions", "readout"), TOKENS),
    "backend": {"local": "the user's own machine", "ndif": "NDIF's servers"},
    "lead_in": {"all": "yes", "questions": "after questions", "off": "no"},
    "modules": {"found": "found automatically"},
    "module": {"mlp": "MLP", "attn": "attention"},
    "score": SCORES,
    "corruption": CORRUPTIONS,
    "direction": {"denoise": "clean values into the corrupted run", "noise": "corrupted values into the clean run"},
}


def experiment_name(name: str) -> str:
    return _EXPERIMENTS.get(name, name.replace("_", " "))


def setting_name(name: str) -> str:
    return _NAMES.get(name, name.replace("_", " ").capitalize())


def setting_value(name: str, value: Any, layers: int) -> str:
    if name in ("window", "head_window", "edge_window", "span") and (value == FIFTH or isinstance(value, int)):
        described = window_described(window_size(value, layers), is_centred=name != "span")
        return described + f" (a fifth of the model's {layers})" * (value == FIFTH)
    if name == "noise" and isinstance(value, str):
        return value.replace(" sigma of subjects ", " times the spread of subjects' embeddings (list ") + ")"
    if name == "layers" and (value == "all" or isinstance(value, list)):
        return "all layers" if value == "all" else f"layer{'s' * (len(value) > 1)} {', '.join(map(str, value))}"
    if isinstance(value, list):
        return ", ".join(setting_value(name, item, layers) for item in value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else _VALUES.get(name, {}).get(str(value), str(value) or "none")


def setting_rows(settings: dict[str, Any], layers: int) -> list[tuple[str, str]]:
    return [
        (setting_name(name), setting_value(name, value, layers))
        for name, value in settings.items()
        if name != "experiment"
    ]
