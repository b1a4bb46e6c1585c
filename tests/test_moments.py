"""Key statistics stay within the budget, and their numbers depend neither on it nor on a server's autocast."""

import edit_oracle
import families
import nnsight
import pytest
import torch
from ndif_server import control

import trace_remote as tr
from trace_remote.backends.budget import fit_budget, server_gpu_bytes
from trace_remote.backends.ndif import model as remote
from trace_remote.editing import statistics
from trace_remote.editing.texts import own_text
from trace_remote.engine.editing import keys
from trace_remote.engine.host import without_autocast

SITES = [(1, "attn"), (1, "mlp"), (3, "mlp")]
TEXTS = [list(range(start, start + 5 + start % 3)) for start in range(10, 20)]


@pytest.mark.parametrize(("room", "expected"), [(0, [1, 1, 1]), (30_000, [2, 1]), (10**6, [3])])
def test_sites_that_do_not_fit_together_are_summed_in_turn(room, expected, monkeypatch):
    model = tr.load(families.build("llama", intermediate_size=49), tokenizer=families.tokenizer())
    budget, groups, measure = model.budget() | {"base": 30, "moment_bytes": room}, [], keys._moments
    monkeypatch.setattr(model, "budget", lambda: budget)
    monkeypatch.setattr(keys, "_moments", lambda *args: groups.append(len(args[-1])) or measure(*args))
    moments = model.compute(keys.second_moments, TEXTS, SITES)
    assert groups == expected
    for (layer, module), moment in zip(SITES, moments, strict=True):
        projection = model.hf.get_submodule(model.layout[f"{module}_projection"][layer])
        truth = edit_oracle.moment(model.hf, projection, TEXTS).float()
        torch.testing.assert_close(moment, truth, rtol=1e-4, atol=1e-4)
        assert moment.equal(moment.T)


def test_the_room_for_them_shrinks_when_memory_runs_out(tiny):
    first, second = (fit_budget(tiny.layout, 8e9, True, halvings)["moment_bytes"] for halvings in (0, 1))
    assert 2 * second == first < 8e9


def test_moments_are_saved_before_more_are_measured(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACE_REMOTE_CACHE", str(tmp_path))
    monkeypatch.setattr(statistics, "MOST_HELD_BYTES", 2 * 4 * 48**2)
    saved, measure = [], keys._moments
    monkeypatch.setattr(
        keys, "_moments", lambda *args: saved.append(len([*tmp_path.rglob("keys-*")])) or measure(*args)
    )
    measured = statistics.Statistics(tiny, tokens=100)
    measured.prepare((layer, "mlp") for layer in range(4))
    assert saved == [0, 2]
    truth = edit_oracle.moment(tiny.hf, tiny.hf.model.layers[3].mlp.down_proj, own_text(tiny, 100))
    torch.testing.assert_close(measured.moment((3, "mlp")), truth.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "width", "keys_width", "layers", "vocabulary"),
    [(7.62e9, 3584, 18944, 28, 152064), (8.03e9, 4096, 14336, 32, 128256), (1.56e9, 1600, 6400, 48, 50257)],
    ids=["qwen2.5-7b", "llama-3.1-8b", "gpt2-xl"],
)
def test_a_servers_allowance_has_room_for_a_moment(weights, width, keys_width, layers, vocabulary):
    layout = {"width": width, "dtype": "bfloat16", "hidden": [""] * layers, "vocabulary": vocabulary}
    allowed = server_gpu_bytes(2 * weights)
    budget = fit_budget(layout, allowed, True)
    assert allowed <= 0.15 * 2 * weights + 500 * 2**20
    assert 4 * keys_width * (keys_width + budget["base"]) <= budget["moment_bytes"]
    assert budget["moment_bytes"] + 4 * keys_width**2 / keys.STRIPS < 0.7 * allowed


def as_on_a_gpu_server(model, function, *args):
    with torch.autocast("cpu", torch.bfloat16):
        return function(model, *args)


def under_autocast(model, function, *args):
    return as_on_a_gpu_server(model, without_autocast, function, *args)


def test_a_servers_autocast_rounds_neither_moments_nor_edits(tiny):
    draws = torch.Generator().manual_seed(0)
    change = {tiny.layout["mlp_projection"][0]: (torch.randn(32, 48, generator=draws) / 10,)}
    job = (keys.second_moments, tiny.layout | {"changes": change}, tiny.budget(), TEXTS, SITES)
    expected, rounded, found = tiny.call(*job), tiny.call(as_on_a_gpu_server, *job), tiny.call(under_autocast, *job)
    assert all(map(torch.equal, found, expected, strict=True))
    assert not any(map(torch.allclose, rounded, expected, strict=True))


def test_jobs_on_a_server_turn_autocast_off(monkeypatch):
    """The loopback server has no GPU, and so no autocast, unless the job brings its own."""
    if not control.is_up():
        pytest.skip("no NDIF server: start one with `make ndif-up`")
    monkeypatch.setenv("NDIF_HOST", control.HOST)
    model = tr.load(control.MODELS[0], remote=True)
    (expected,) = model.compute(keys.second_moments, TEXTS, SITES[:1])
    nnsight.register(__name__)
    monkeypatch.setattr(remote, "without_autocast", under_autocast)
    torch.testing.assert_close(model.compute(keys.second_moments, TEXTS, SITES[:1]), [expected], rtol=1e-5, atol=1e-6)
    monkeypatch.setattr(remote, "without_autocast", as_on_a_gpu_server)
    assert not torch.allclose(model.compute(keys.second_moments, TEXTS, SITES[:1])[0], expected, rtol=1e-5, atol=1e-6)
