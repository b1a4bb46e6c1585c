"""Pairs against a real NDIF server: `make ndif-up` starts one, and without it these are skipped."""

import pytest
import xarray as xr
from ndif_server import control
from test_ndif import GPT2, server  # noqa: F401 (a fixture)

import trace_remote as tr

PAIR = tr.Pair("The capital of France is", "The capital of Italy is", ["Paris", "Lutetia"], "Rome")


@pytest.mark.parametrize("sandboxed", [False, True], ids=["trusted", "sandboxed"])
def test_pairs_on_ndif_equal_local_ones(sandboxed, trained, monkeypatch):
    monkeypatch.setenv("NDIF_HOST", control.HOST)
    monkeypatch.setenv("TRACE_REMOTE_SANDBOX", str(int(sandboxed)))
    there = tr.load(GPT2, remote=True)
    branches = {
        "key": tr.Patch("attn", 9, "all", heads=8, part="key"),
        "neurons": tr.Patch("mlp", 0, "subject", neurons=range(500)),
        "added": tr.Patch("hidden", 8, "last", [1.0, -1.0] * 384, add=True),
    }
    calls = [
        lambda model: tr.patch(model, PAIR, branches).score_patched,
        lambda model: tr.patch_paths(model, PAIR, to=["1.3"], part="value").score_path_patched,
        lambda model: tr.activations(model, PAIR, "query", layers=3),
    ]
    if sandboxed:
        with pytest.raises(tr.TraceError, match="needs gradients"):
            tr.screen(there, PAIR)
    else:
        calls.append(lambda model: tr.screen(model, PAIR, top=1).estimated_effect)
    for call in calls:
        xr.testing.assert_allclose(call(there).drop_vars("metadata"), call(trained()).drop_vars("metadata"), atol=2e-4)
