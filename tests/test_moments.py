"""Key statistics stay within the budget, and their numbers don't depend on it."""

import edit_oracle
import families
import pytest
import torch

import trace_remote as tr
from trace_remote.backends.budget import fit_budget
from trace_remote.engine.editing import keys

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
