"""Products that a CPU takes in float32 give the numbers of the model's own precision."""

import families
import numpy as np
import pytest
import torch
from agreement import NOISE
from torch.utils._python_dispatch import TorchDispatchMode

import trace_remote as tr
from trace_remote.backends.local.cpu import widening

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")


@pytest.fixture(autouse=True)
def no_instructions(monkeypatch):
    monkeypatch.setattr(widening, "_is_slow", lambda dtype: dtype in (torch.bfloat16, torch.float16))


class ProductTypes(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() in ("aten::mm", "aten::addmm"):
            self.seen |= {args[-1].dtype}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_both_passes_are_widened_and_rounded_once(dtype):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32, dtype=dtype), torch.randn(2, 5, 64, dtype=dtype, requires_grad=True)
    with ProductTypes() as products, widening.widened(layer):
        output = layer(x)
        (gradient,) = torch.autograd.grad(output, x, output)
    assert products.seen == {torch.float32}
    weight, rounding = layer.weight.double(), {"rtol": torch.finfo(dtype).eps, "atol": 1e-6}
    torch.testing.assert_close(output, (x.double() @ weight.T + layer.bias).to(dtype), **rounding)
    torch.testing.assert_close(gradient, (output.double() @ weight).to(dtype), **rounding)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"dtype": "float16"}, 0.01), ({"quantize": "int8"}, 1e-4)], ids=str
)
def test_a_trace_is_that_of_stock_kernels(options, tolerance, tmp_path, monkeypatch):
    families.build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    model = tr.load(tmp_path, tokenizer=families.tokenizer(), device_map="cpu", **options)
    found = np.log(tr.restore(model, FACT, noise=NOISE).p_restored.values)
    assert model.path == "packed" and not any(module.training for module in model.hf.modules())
    monkeypatch.setenv("TRACE_REMOTE_KERNELS", "stock")
    expected = np.log(tr.restore(model, FACT, noise=NOISE).p_restored.values)
    assert abs(found - expected).mean() < tolerance * expected.std()
