"""`load`: from a name or a model in memory to a verified model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import nn

from trace_remote.backends.local.model import LocalModel
from trace_remote.backends.local.turns import turn
from trace_remote.backends.ndif.model import RemoteModel
from trace_remote.backends.ndif.server import Server
from trace_remote.errors import TraceError
from trace_remote.models.adapters import active_names, unwrapped
from trace_remote.models.checkpoint import locate, token_limit
from trace_remote.models.hub_kernels import no_hub_kernels
from trace_remote.models.model import Model
from trace_remote.models.names import read_name
from trace_remote.models.tokens import Tokens
from trace_remote.validation import as_flag


def load(
    model: str | os.PathLike | Any,
    *,
    tokenizer: Any = None,
    name: str | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike | None = None,
    dtype: Any = None,
    device_map: Any = None,
    max_memory: dict | None = None,
    quantize: str | None = None,
    remote: bool = False,
    bos: bool | None = None,
    chat: bool | None = None,
    lead_in: bool | None = None,
    modules: Mapping[str, str] | None = None,
    path: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model, ready for tracing and editing.

    A short trial finds the attention and MLP modules of each block, and checks that the fast way of computing patched
    runs gives this model's own numbers.

    Args:
        model: A name on the Hugging Face Hub, a folder, or a transformers or PEFT model that is already in memory.
            A PEFT adapter's name or folder loads it on the base model that it names. Add "@REVISION" to a name for
            one of its checkpoints, and "+chat" for its chat form. Both become a part of its label.
        tokenizer: The tokenizer to use. A model in memory needs one; a name or folder brings its own.
        name: The model's label in results. The default is its name or folder.
        revision: A branch, tag or commit on the Hub.
        adapter: The name or folder of a PEFT adapter to put on this model.
        dtype: "float32" (the default on a CPU), "bfloat16" or "float16". On a GPU the default is the checkpoint's.
        device_map: As in accelerate. The default is one GPU if there is one; "auto" spreads and offloads.
        max_memory: As in accelerate: the most that `device_map="auto"` may put on each device.
        quantize: "nf4" or "int8", through bitsandbytes.
        remote: Run on NDIF, and download no weights.
        bos: Force the beginning-of-sequence token on or off. The default is the tokenizer's.
        chat: Put prompts in the chat template: a question as the user's message, a statement as the reply's start.
        lead_in: Let the model say a few words of its own before the object, such as "the city of", and trace the fact
            with them added to its prompt. By default only questions in a chat get one. Edits never do.
        modules: The paths of any modules that are not found unaided. "blocks", "embedding" and "head" are paths from
            the model, and "attn" and "mlp" are paths from a block.
        path: Insist on one way of computing patched runs. From fastest to slowest they are "packed", "packed-dense",
            "plain" and "full". The default is the fastest that passes the trial.
        trust_remote_code: Allow the checkpoint's own Python code to run, and compiled kernels from the Hub.

    Returns:
        The model, to pass to any experiment or editor.

    Raises:
        TraceError: If the model can't be loaded or traced. The message says why, and what to try.

    Examples:
        >>> tr.load("distilbert/distilgpt2", dtype="float32")
        <Model distilbert/distilgpt2: 6 layers, float32, packed path>
    """
    for option, flag in {
        "remote": remote,
        "bos": bos or False,
        "chat": chat or False,
        "lead_in": lead_in or False,
        "trust_remote_code": trust_remote_code,
    }.items():
        as_flag(option, flag)
    placement = {"dtype": dtype, "device_map": device_map, "max_memory": max_memory, "quantize": quantize}
    placed = [option for option, value in placement.items() if value is not None]
    loaded: Model
    is_named = isinstance(model, str | os.PathLike)
    with turn(), no_hub_kernels() if is_named and not trust_remote_code else nullcontext():
        if isinstance(model, str | os.PathLike):
            named = read_name(model, revision=revision, chat=chat, bos=bos)
            revision, chat = named.revision, named.chat
            checkpoint, added, base_label, label = locate(named, adapter, trust_remote_code)
            if remote and placed:
                raise TraceError(
                    f"The server chooses how it holds a model: leave out {placed[0]} when running on NDIF."
                )
            if remote and added:
                raise TraceError(f"Adapters can't be used on NDIF: load {added.name} without remote (--remote).")
            if remote:
                server = Server()
                deployment = server.deployment(checkpoint.name, revision)
            limit = token_limit(checkpoint.config())
            tokenizer = tokenizer or (added and added.tokenizer()) or checkpoint.tokenizer()
            tokens = Tokens(tokenizer, bos, limit, chat, lead_in)
            if remote:
                loaded = RemoteModel(name or label, checkpoint, tokens, server, deployment)
            elif added:
                hf = added.put_on(checkpoint.weights(**placement))
                names = {active_names(unwrapped(hf)): name or label}
                loaded = LocalModel(base_label, hf, tokens, checkpoint.commit, names)
            else:
                hf = checkpoint.weights(**placement)
                loaded = LocalModel(name or label, hf, tokens, checkpoint.commit)
        else:
            elsewhere = {"remote": remote, "revision": revision, "adapter": adapter}
            _require_usable(model, tokenizer, placed + [option for option, value in elsewhere.items() if value])
            root = unwrapped(model)
            tokens = Tokens(tokenizer, bos, token_limit(root.config), bool(chat), lead_in)
            loaded = LocalModel(name or root.name_or_path or type(root).__name__, model, tokens, "")
        loaded.verify(modules or {}, path)
    return loaded


def _require_usable(model: Any, tokenizer: Any, options: list[str]) -> None:
    if not isinstance(model, nn.Module) or not hasattr(unwrapped(model), "config"):
        raise TraceError(
            f"A {type(model).__name__} can't be loaded: give a name on the Hub, a folder, or a transformers model "
            "(that of a loaded model is its .hf)."
        )
    if tokenizer is None:
        raise TraceError("A model in memory needs its tokenizer: call load(model, tokenizer=tokenizer).")
    if options:
        raise TraceError(f"A model in memory is used as it is: leave out {options[0]}, or load it by name.")
