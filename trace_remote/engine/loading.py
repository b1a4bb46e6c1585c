"""`load`: from a name or a model in memory to a verified model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trace_remote.engine.local import LocalModel
from trace_remote.engine.model import Model
from trace_remote.engine.remote import RemoteModel
from trace_remote.engine.server import Server
from trace_remote.errors import TraceError
from trace_remote.models.loading import Checkpoint, token_limit
from trace_remote.models.tokens import Tokens


def load(
    model: str | os.PathLike | Any,
    *,
    tokenizer: Any = None,
    name: str | None = None,
    revision: str | None = None,
    dtype: Any = None,
    device_map: Any = None,
    max_memory: dict | None = None,
    quantize: str | None = None,
    remote: bool = False,
    bos: bool | None = None,
    chat: bool = False,
    modules: Mapping[str, str] | None = None,
    path: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model, find its layout, and check both the layout and the fast path on it.

    Args:
        model: A name on the Hugging Face Hub, a folder, or a transformers model that is already in memory.
        tokenizer: Needed for a model in memory.
        name: Its label in results.
        revision: A branch, tag or commit on the Hub.
        dtype: "float32" (the default on a CPU), "bfloat16" or "float16". On a GPU the default is the checkpoint's.
        device_map: As in accelerate. The default is one GPU if there is one; "auto" spreads and offloads.
        max_memory: As in accelerate: the most that `device_map="auto"` may put on each device.
        quantize: "nf4" or "int8", through bitsandbytes.
        remote: Run on NDIF, and download no weights.
        bos: Force the beginning-of-sequence token on or off. The default is the tokenizer's.
        chat: Put prompts in the chat template: a question as the user's message, any other as the start of the reply.
        modules: Paths for any of "blocks", "embedding", "head", and from a block "attn" and "mlp".
        path: Insist on "packed", "packed-dense", "plain" or "full". The default is the fastest that is right.
        trust_remote_code: Allow the checkpoint's own Python code to run.
    """
    placement = {"dtype": dtype, "device_map": device_map, "max_memory": max_memory, "quantize": quantize}
    placed = [option for option, value in placement.items() if value is not None]
    loaded: Model
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(os.fspath(model), revision, trust_remote_code)
        if remote and placed:
            raise TraceError(f"The server chooses how it holds a model: leave out {placed[0]} when running on NDIF.")
        if remote:
            server = Server()
            deployment = server.deployment(checkpoint.name, revision)
        limit = token_limit(checkpoint.config())
        tokens = Tokens(tokenizer or checkpoint.tokenizer(), bos, limit, chat)
        name = name or os.path.normpath(checkpoint.name).replace(os.sep, "/")
        if remote:
            loaded = RemoteModel(name, checkpoint, tokens, server, deployment)
        else:
            loaded = LocalModel(name, checkpoint.weights(**placement), tokens, checkpoint.commit())
    else:
        if tokenizer is None:
            raise TraceError("A model in memory needs its tokenizer: call load(model, tokenizer=tokenizer).")
        if unusable := placed + ["remote"] * remote + ["revision"] * bool(revision):
            raise TraceError(f"A model in memory is used as it is: leave out {unusable[0]}, or load it by name.")
        tokens = Tokens(tokenizer, bos, token_limit(model.config), chat)
        loaded = LocalModel(name or model.name_or_path or type(model).__name__, model, tokens, "")
    loaded.verify(modules or {}, path)
    return loaded
