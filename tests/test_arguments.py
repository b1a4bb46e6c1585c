"""A slip in a call works, or is answered with what to write."""

import inspect

import pandas as pd
import pytest

import trace_remote as tr

FACT = tr.Fact("The capital of {} is", "Peru", "Lima")
REQUEST = tr.EditRequest("The capital of {} is", "Peru", "Rome", old="Lima")
SLIPS = {
    r"give 'store' under its name, one of generate=, store=": lambda model: tr.evaluate(model, REQUEST, "store"),
    r"generate is 'no': give True or False": lambda model: tr.evaluate(model, REQUEST, generate="no"),
    r"pass tr.load\('gpt2'\)": lambda model: tr.restore("gpt2", FACT),
    r"pass tr.load\(model, tokenizer=tokenizer\)": lambda model: tr.known(model.hf, FACT),
    r"pass model.load\(\)": lambda model: tr.lens(tr.LazyModel("gpt2"), FACT),
    r"no option 'layers': write layer=": lambda model: tr.edit(model, REQUEST, layers=1),
    r"no option 'stor': write store=": lambda model: tr.evaluate(model, REQUEST, stor="store"),
    r"no option 'position': write positions=": lambda model: tr.restore(model, FACT, position="all"),
    r"layer to edit is \[1, 2\]": lambda model: tr.edit(model, REQUEST, layer=[1, 2]),
    r"strength is 'high'": lambda model: tr.edit(model, REQUEST, strength="high"),
    r"give tr.Noise\(\)": lambda model: tr.restore(model, FACT, noise=True),
    r"store is True": lambda model: tr.restore(model, FACT, store=True),
    r"such as Lens\(\)": lambda model: tr.run(model, tr.Lens, FACT),
    r"such as tr.Restoration\(\)": lambda model: tr.study(model, FACT, experiments=["restoration"]),
    r"no edit requests": lambda model: tr.edit(model, FACT),
    r"n is 'store'": lambda model: tr.known(model, FACT, "store"),
    r"is its .hf": lambda model: tr.load(model),
}


@pytest.mark.parametrize("remedy", SLIPS)
def test_a_slip_says_what_to_write(tiny, remedy):
    with pytest.raises(tr.TraceError, match=remedy):
        SLIPS[remedy](tiny)


def test_slips_with_one_meaning_work(tiny, tmp_path, capsys):
    table = pd.DataFrame([{"prompt": FACT.prompt, "subject": "Peru", "object": "Lima"}])
    table.to_csv(tmp_path / "facts.csv")
    expected = tr.sever(tiny, FACT, noise=tr.Noise(0.1), layers=[2])
    for facts in (table, table.to_dict("records"), tmp_path / "facts.csv", iter([FACT])):
        assert tr.sever(tiny, facts, noise=0.1, layers=2, progress=True).p_severed.values.tolist() == (
            expected.p_severed.values.tolist()
        )
    assert "severing" in capsys.readouterr().err
    edit = tr.edit(tiny, REQUEST, layer=1, strength=2, tokens=100, check=False, progress=False)
    scored = tr.evaluate(tiny, REQUEST, generate=False, edit=edit.save(tmp_path / "edit"))
    assert list(scored.model.values) == ["tiny", f"tiny + {edit.label}"]


def test_options_are_keyword_only():
    shown_in_the_manual = {
        "activations": {"site"},
        "known": {"n"},
        "known_to_all": {"n"},
        "study": {"n", "store"},
        "variations": {"noise"},
    }
    shown_in_the_manual["trace"] = {"subject"}  # no option: it is left out only beside a Fact
    for name in tr.__all__:
        if inspect.isfunction(function := getattr(tr, name)):
            parameters = inspect.signature(function).parameters.values()
            options = {
                own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD and own.default is not own.empty
            }
            assert options == shown_in_the_manual.get(name, set()), name
