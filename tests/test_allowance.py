"""An edit's jobs on a 7B model fit in what NDIF allows, and beside the weights on a 24 GB card.

The model has shapes but no values, so its tensors are counted without being allocated.
"""

import weakref

import families
import nnsight
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trace_remote as tr
from trace_remote.backends.budget import fit_budget, server_gpu_bytes
from trace_remote.editing.goals import goal_of
from trace_remote.engine.editing import descent, keys
from trace_remote.engine.text.generation import sample_texts

LAYERS, SITE = 28, (2, "mlp")
SHAPE = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064, "num_hidden_layers": LAYERS}
SHAPE |= {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}
WEIGHTS = 15.23e9
ROOM = {"ndif": server_gpu_bytes(WEIGHTS), "card": 23e9 - WEIGHTS}


class Memory(TorchDispatchMode):
    """Counts the bytes of new tensors on the meta device. What is read from there is all ones."""

    def __init__(self, hf):
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet(weight.untyped_storage() for weight in hf.parameters())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "aten::_local_scalar_dense" and args[0].is_meta:
            return 0
        if func.name() == "aten::_to_copy" and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.ones((), dtype=kwargs.get("dtype") or args[0].dtype).expand(args[0].shape)
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.fixture(scope="module")
def small():
    return tr.load(families.build("qwen2", num_hidden_layers=LAYERS), tokenizer=families.tokenizer())


@pytest.fixture(scope="module")
def peak(small):
    """Gives the peak of a job, whose arguments follow from its budget."""
    with torch.device("meta"):
        hf = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**SHAPE), dtype=torch.bfloat16)
    layout = small.layout | {"width": 3584, "vocabulary": 152064, "dtype": "bfloat16"}
    model = nnsight.NNsight(hf.eval())
    assert hf.get_memory_footprint() == pytest.approx(WEIGHTS, rel=0.001)

    def run(room, job, arguments):
        budget = fit_budget(layout, room, True)
        with Memory(hf) as memory:
            job(model, layout, budget, *arguments(budget))
        return memory.peak

    return run


@pytest.mark.parametrize("room", ROOM.values(), ids=ROOM)
def test_statistics(room, peak):
    sites = [(layer, "mlp") for layer in range(4)]
    found = peak(room, keys.second_moments, lambda budget: ([[5] * 40] * (budget["base"] // 20), sites))
    assert 4 * 18944**2 < found < 0.9 * room


@pytest.mark.parametrize("room", ROOM.values(), ids=ROOM)
def test_the_text_for_them(room, peak):
    sample = {"start": [5] * 38, "length": 40, "seed": [0]}
    assert 0 < peak(room, sample_texts, lambda budget: ([sample] * (budget["base"] // 10), 500)) < 0.9 * room


@pytest.mark.parametrize("room", ROOM.values(), ids=ROOM)
def test_the_descent_of_a_sweep(room, peak, small):
    request = tr.EditRequest("{} is located in the country of", "Kyoto", "Peru")
    goal = goal_of(small, request, ["It is so. "] * 5) | {"reader": torch.ones(18944)}
    steps = {"steps": 2, "rate": 0.5, "stop_below": 0, "drift_weight": 1, "decay": 0.5, "clamp": 1}
    assert 0 < peak(room, descent.find_shifts, lambda budget: (SITE, [goal] * 16, steps, {})) < 0.9 * room
