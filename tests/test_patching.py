"""Which run a user's patches go into, and which patches are refused because they can do nothing."""

import families
import pytest
import xarray as xr
from agreement import NOISE, close, own, traced

import trace_remote as tr
from trace_remote.experiments.patching import Patching
from trace_remote.ids import content_id
from trace_remote.models.model import PATHS

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
ENDS_WITH_SUBJECT = tr.Fact("The capital of {}", "Peru", "is")
HEAD = tr.Patch("attn", 2, "last", "corrupted", heads=[1])
RESTORED = tr.Patch("hidden", 1)


def patched(model, branches, facts=FACT, noise=NOISE, into=None, store=None):
    return tr.patch(model, facts, branches, noise=noise, into=into, store=store)


@pytest.fixture(scope="module")
def truth(tiny):
    return traced(families.oracle_of("llama", tiny.hf), tiny.tokenizer, FACT)


def clean_with_a_corrupted_head(hf, truth, layer, head):
    projection, last, seen = hf.model.layers[layer].self_attn.o_proj, len(truth.prompt) - 1, []
    columns = slice(8 * head, 8 * head + 8)
    with projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
        truth.p()

    def write(_, inputs):
        inputs[0][:, last, columns] = seen[0][:, last, columns]

    with projection.register_forward_pre_hook(write):
        return truth.oracle.fact(truth.prompt, truth.answer, truth.span, 0.0, NOISE.samples).p()[1:].mean()


@pytest.mark.parametrize("path", PATHS)
def test_corrupted_values_go_into_the_clean_run(tiny, truth, path):
    model, subject = tr.load(tiny.hf, tokenizer=tiny.tokenizer, path=path), truth.span[1] - 1
    branches = {
        "head": HEAD,
        "mlp": tr.Patch("mlp", 1, value="corrupted"),
        "restored": RESTORED,
        "severed": [RESTORED, tr.Patch("mlp", range(4), value="corrupted")],
    }
    found = own(patched(model, branches), FACT)
    assert list(found["into"].values) == ["clean", "clean", "corrupted", "corrupted"]
    expected = [clean_with_a_corrupted_head(tiny.hf, truth, 2, 1), truth.held("mlp", subject, 1, window=1)]
    close(found.p_patched, [*expected, truth.restored("hidden", subject, 1), truth.severed("mlp", 1)])
    assert abs(expected[0] / truth.p()[0] - 1) > 0.005


def test_into_chooses_the_run(tiny, truth):
    zeroed = truth.p([("mlp", 1, lambda states: states[:, truth.span[1] - 1].zero_())])
    for into, expected in (("clean", zeroed[0]), ("corrupted", zeroed[1:].mean())):
        found = patched(tiny, {"a": tr.Patch("mlp", 1, value="zero")}, into=into)
        close(found.p_patched.item(), expected)
        assert found["into"].item() == into


@pytest.mark.parametrize(
    ("patches", "options", "advice"),
    [
        (RESTORED, {"noise": None}, "pass noise"),
        (RESTORED, {"into": "clean"}, "into='corrupted'"),
        ([HEAD, tr.Patch("mlp", 3, "last", "corrupted")], {"into": "corrupted"}, "into='clean'"),
        (tr.Patch("mlp", 1, value="zero"), {"noise": None, "into": "corrupted"}, "pass noise"),
        (RESTORED, {"into": "noisy"}, "clean"),
        (tr.Patch("mlp", 1, [0, 1]), {}, "before the subject"),
        (tr.Patch("mlp", 1, 0, "corrupted"), {}, "before the subject"),
        (tr.Patch("hidden", 3), {}, "earlier layer"),
        (tr.Patch("attn", 3, "subject", "zero", heads=1), {"noise": None}, "earlier layer"),
        ([RESTORED, tr.Patch("mlp", 1, "last", "corrupted")], {}, "after one that changes it"),
        ([RESTORED, tr.Patch("mlp", 1, value="zero")], {}, "keep one of the two"),
    ],
)
def test_a_patch_that_can_do_nothing_is_refused(tiny, patches, options, advice):
    with pytest.raises(tr.TraceError, match=advice):
        patched(tiny, {"a": patches}, **options)


def test_sweeps_keep_their_members_without_effect(tiny, truth):
    subject, pin = truth.span[1] - 1, tr.Patch("mlp", range(4), value="corrupted")
    cells = [(position, layer) for position in range(len(truth.prompt)) for layer in range(4)]
    for swept in (cells, cells[:4]):
        found = patched(tiny, {cell: tr.Patch("hidden", cell[1], cell[0]) for cell in swept})
        close(found.p_patched[0, 0], [truth.restored("hidden", *cell) for cell in swept])
    found = patched(tiny, {layer: [tr.Patch("hidden", layer, subject), pin] for layer in range(4)})
    close(found.p_patched[0, 0], [truth.severed("mlp", layer) for layer in range(4)])


def test_a_pin_may_follow_a_change_before_the_subject(tiny, truth):
    seen, zero = [], ("mlp", 0, lambda states: states[:, 0].zero_())
    truth.p([("attn", 1, lambda states: seen.append(states[:, 1].clone()))])
    found = patched(tiny, {"a": [tr.Patch("mlp", 0, 0, "zero"), tr.Patch("attn", 1, 1)]}, noise=None)
    close(found.p_patched.item(), truth.p([zero, ("attn", 1, lambda states: states[:, 1].copy_(seen[0]))])[0])


def test_an_effect_on_one_fact_is_enough_also_when_a_run_resumes(tiny, tmp_path):
    branches, facts = {"a": tr.Patch("hidden", 3)}, [FACT, ENDS_WITH_SUBJECT]
    whole = patched(tiny, branches, facts)
    close(whole.p_patched[0, :, 0], [whole.p_corrupted[0, 0], whole.p_clean[0, 1]])
    patched(tiny, branches, ENDS_WITH_SUBJECT, store=tmp_path)
    xr.testing.assert_allclose(patched(tiny, branches, facts, store=tmp_path).p_patched, whole.p_patched)


def test_only_a_changed_meaning_changes_the_settings():
    def before(patch, noise):
        described = [["a", [[patch.module, patch.layers, patch.positions, patch.value, patch.heads]]]]
        return {"patches": content_id(described), **(noise._settings() if noise else {"noise": "none"})}

    zero = tr.Patch("mlp", 1, value="zero")
    for patch, noise, into in ((RESTORED, NOISE, None), (RESTORED, NOISE, "corrupted"), (zero, None, "clean")):
        assert Patching({"a": patch}, noise, into).settings() == before(patch, noise)
    for patch, into in ((HEAD, None), (zero, "clean")):
        assert Patching({"a": patch}, NOISE, into).settings() == before(patch, NOISE) | {"into": "clean"}


def test_branches_into_both_runs_are_stored(tiny, tmp_path):
    branches = {"head": HEAD, "restored": RESTORED}
    xr.testing.assert_equal(patched(tiny, branches, store=tmp_path), patched(tiny, branches))
    assert tr.open_store(tmp_path)["patching"].attrs["into"] == '["clean", "corrupted"]'
