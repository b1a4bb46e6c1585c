"""Get a causal model and its tokenizer from the Hub or a folder, or say in one line why not."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from shutil import rmtree
from typing import Any

import psutil
import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError
from transformers.utils import cached_file

from trace_remote.errors import TraceError, first_line
from trace_remote.models.adapters import plain_name
from trace_remote.models.names import ModelName, read_name
from trace_remote.process import launch_variable, variables_set
from trace_remote.quiet import quiet_transformers

DTYPES = ("float32", "bfloat16", "float16")
QUANTIZATIONS = ("nf4", "int8")
SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")
MAX_TOKENS = 1024
NO_MPS = (
    "Apple's GPU (MPS) is not supported, since it lacks the float64 that the checks and the editors need: run on the "
    "CPU, with device_map='cpu' (--device-map cpu) or model.to('cpu')."
)
_NO_CONVERSION = {"DISABLE_SAFETENSORS_CONVERSION": "1"}
"""Or transformers would ask a service to convert a repository that has no safetensors, and to open a pull request."""


@dataclass(frozen=True)
class Checkpoint:
    """A model on the Hub or in a folder."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    first_file = "config.json"

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.commit or None, "trust_remote_code": self.trust_remote_code}

    @cached_property
    def commit(self) -> str:
        """The Hub commit that every file is read from, even if its branch moves meanwhile; empty for a folder."""
        if Path(self.name).is_dir():
            return ""
        with self.explained():
            return Path(cached_file(self.name, self.first_file, revision=self.revision)).parent.name

    def config(self) -> Any:
        with self.explained():
            config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
        masked = any(name.endswith("ForMaskedLM") for name in config.architectures or [])
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.trust_remote_code
        if masked or not causal or getattr(config, "is_encoder_decoder", False):
            raise TraceError(
                f"{self.name} is an encoder or another kind of model ({config.model_type}), not a causal language "
                "model: name one that predicts the next token, such as openai-community/gpt2."
            )
        return config

    def tokenizer(self) -> Any:
        with self.explained():
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise TraceError(f"{self.name} has no tokenizer files: save the tokenizer beside the model.")
        return tokenizer

    def skeleton(self) -> Any:
        """The model's modules, without their weights."""
        config = self.config()
        with self.explained(), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=self.trust_remote_code)

    def weights(self, dtype: Any, device_map: Any, quantize: str | None, max_memory: dict | None) -> Any:
        config = self.config()
        device_map = choose_device(device_map)
        dtype = choose_dtype(dtype, device_map, config)
        if device_map in SPREADS and torch.backends.mps.is_available():  # accelerate would choose it
            max_memory = {"cpu": (max_memory or {}).get("cpu", psutil.virtual_memory().available)}
        # accelerate writes here only if some weights must go to disk and can't be read from the checkpoint itself.
        offload_folder = tempfile.mkdtemp(prefix="trace-remote-offload-")
        try:
            with self.explained(), variables_set(_NO_CONVERSION):
                hf, report = transformers.AutoModelForCausalLM.from_pretrained(
                    self.name,
                    dtype=dtype,
                    device_map=device_map,
                    max_memory=max_memory,
                    offload_folder=offload_folder,
                    weights_only=True,
                    output_loading_info=True,
                    **({"quantization_config": quantization_config(quantize, dtype)} if quantize else {}),
                    **self._options,
                )
        except BaseException:
            rmtree(offload_folder)
            raise
        weakref.finalize(hf, rmtree, offload_folder, ignore_errors=True)
        if missing := sorted(report["missing_keys"]):
            raise TraceError(
                f"{self.name} has no weights for {missing[0]} ({len(missing)} missing in all), which would be left "
                "random: name a checkpoint that was saved as a causal language model."
            )
        return hf

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Load quietly, and turn the libraries' errors into one line."""
        try:
            with quiet_transformers():
                yield
        except TraceError:
            raise
        except torch.OutOfMemoryError as error:
            raise TraceError(
                f"{self.name} does not fit on the GPU: spread it with device_map='auto' (--device-map auto), or "
                "shrink it with quantize='nf4' (--quantize nf4)."
            ) from error
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError, UnpicklingError, EOFError) as error:
            wanted = f"{self.name} at revision {self.revision}" if self.revision else self.name
            raise TraceError(f"Can't load {wanted}: {_diagnose(error)}") from error


class Adapter(Checkpoint):
    """A PEFT adapter on the Hub or in a folder."""

    first_file = "adapter_config.json"

    def _file(self, name: str) -> str | None:
        with self.explained():
            return cached_file(
                self.name,
                name,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )

    def exists(self) -> bool:
        return bool(self._file("adapter_config.json"))

    def base(self) -> Checkpoint:
        with self.explained():
            config = json.loads(Path(self._file("adapter_config.json") or "").read_bytes())
        if self._file("config.json") and (
            self._file("model.safetensors") or self._file("model.safetensors.index.json")
        ):
            raise TraceError(
                f"{self.name} holds both a whole model and an adapter, which may already be merged into it: keep them "
                "in two folders, and name the one that you mean."
            )
        if not (name := config.get("base_model_name_or_path")):
            raise TraceError(
                f"The adapter {self.name} names no base model: load that model, with adapter={self.name!r} (--adapter)."
            )
        return Checkpoint(name, config.get("revision"), self.trust_remote_code)

    def tokenizer(self) -> Any:
        """Its own, or None."""
        return super().tokenizer() if self._file("tokenizer.json") else None

    def put_on(self, hf: Any) -> Any:
        import peft

        if not self.exists():
            raise TraceError(
                f"{self.name} is no PEFT adapter: name a folder or repository with an adapter_config.json."
            )
        # A new adapter's weights are drawn at random before they are read.
        with self.explained(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            saved = peft.load_peft_weights(self.name, device="cpu", revision=self.revision)
            # An adapter that was trained with added tokens holds the whole, larger embedding.
            table = next(path for path, module in hf.named_modules() if module is hf.get_input_embeddings())
            for weight in (weight for name, weight in saved.items() if plain_name(name) == f"{table}.weight"):
                hf.resize_token_embeddings(len(weight), mean_resizing=False)
            adapted = peft.PeftModel.from_pretrained(hf, self.name, revision=self.revision)
            wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        # PEFT only warns of the first, and passes over the second.
        strays = [name for name in saved.keys() - wanted.keys() if "base_layer" not in name and "lora_" in name]
        if misfits := sorted(wanted.keys() - saved.keys()) or sorted(strays):
            raise TraceError(
                f"The adapter {self.name} does not fit {hf.name_or_path}: only one of them has {misfits[0]}. Load it "
                "on the model that it was trained for."
            )
        return adapted


def locate(
    named: ModelName, adapter: str | os.PathLike | None, trust_remote_code: bool
) -> tuple[Checkpoint, Adapter | None, str, str]:
    """The whole model and any adapter that are meant; then the labels without that adapter and with it."""
    checkpoint = Checkpoint(named.source, named.revision, trust_remote_code)
    if adapter is not None:
        added = read_name(adapter)
        if added.chat:
            raise TraceError(f"The adapter {os.fspath(adapter)} has no chat form: add +chat to the model's name.")
        return (
            checkpoint,
            Adapter(added.source, added.revision, trust_remote_code),
            named.label,
            named.label_with(added),
        )
    if (found := Adapter(named.source, named.revision, trust_remote_code)).exists():
        base = found.base()
        return base, found, named.label_of_base(base.name), named.label
    return checkpoint, None, named.label, named.label


def _diagnose(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, hub_errors.GatedRepoError):
            return "it is gated. Accept its licence on huggingface.co, then run `hf auth login`."
        if isinstance(cause, hub_errors.RevisionNotFoundError):
            return "it has no such revision. Name a branch, tag or commit from its page."
        if isinstance(cause, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            return (
                "there is no such folder or public model. Check the spelling, or run `hf auth login` if it is private."
            )
        if isinstance(cause, hub_errors.LocalEntryNotFoundError):
            return "the Hub did not serve it, and it is not in the cache. Check its spelling and your connection."
        cause = cause.__cause__
    if "trust_remote_code" in str(error):
        return "it runs its own code. Read that code, then allow it with trust_remote_code=True (--trust-remote-code)."
    if isinstance(error, UnpicklingError):
        return "its pickled weights are damaged, or hold more than tensors and so could run code. Name another copy."
    if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
        return "a file of its weights is damaged or cut short. Delete it and download it again."
    if "pytorch_model.bin" in str(error):
        return "neither model.safetensors nor pytorch_model.bin was found. If you are offline, download it first."
    return f"{first_line(error)} Check that it is a whole checkpoint that this transformers release knows."


def choose_device(device_map: Any) -> Any:
    """What was asked for; else one GPU if there is one, and under torchrun or srun each process's own."""
    count = torch.cuda.device_count()
    if device_map is None:
        return f"cuda:{int(launch_variable('LOCAL_RANK') or 0) % count}" if count else "cpu"
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if any(str(place).startswith("mps") for place in places):
        raise TraceError(NO_MPS)
    gpus = [*(["cuda"] if count else []), *(f"cuda:{index}" for index in range(count))]
    choices = ["cpu", *gpus, *SPREADS]
    if isinstance(device_map, str) and device_map not in choices:
        raise TraceError(f"There is no device {device_map!r} here: choose from {', '.join(choices)}.")
    return device_map


def choose_dtype(dtype: Any, device_map: Any, config: Any) -> torch.dtype:
    """What was asked for; else float32 on a CPU, and on a GPU the precision that the weights were saved in."""
    if dtype is None:
        on_cpu = str(device_map) == "cpu" or not torch.cuda.is_available()
        dtype = "float32" if on_cpu else getattr(config, "dtype", None) or "float32"
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TraceError(f"The dtype {name!r} is not supported: choose from {', '.join(DTYPES)}.")
    return getattr(torch, name)


def quantization_config(quantize: str, dtype: torch.dtype) -> Any:
    if quantize not in QUANTIZATIONS:
        raise TraceError(f"The quantisation {quantize!r} is not supported: choose from {', '.join(QUANTIZATIONS)}.")
    if quantize == "int8":
        # By default the columns kept in floating point depend on the whole batch, so one branch would change
        # another's numbers. This keeps them all: only the weights are rounded.
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=1e-6)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def quantization_of(hf: Any) -> str:
    """The name of a loaded model's quantisation, or "none"."""
    config = getattr(hf.config, "quantization_config", None)
    if config is None:
        return "none"
    settings = config if isinstance(config, dict) else config.to_dict()
    if settings.get("load_in_4bit"):
        return settings["bnb_4bit_quant_type"]
    return "int8" if settings.get("load_in_8bit") else str(settings.get("quant_method"))


def token_limit(config: Any) -> int:
    """The most tokens in a fact. Past its original length, a model may rescale its positions by the batch's length."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    lengths = [getattr(text, "max_position_embeddings", None)]
    if rope.get("rope_type") == "longrope":
        lengths.append(rope.get("original_max_position_embeddings"))
    return min([MAX_TOKENS, *(length for length in lengths if length and length > 0)])
