"""Every figure fits a paper, or draws on the axes that it is lent; and `tr.trace` draws one fact."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.text import Text

import trace_remote as tr

NOISE = tr.Noise(std=1, samples=1)
OF_ONE = {"restoration_maps": 3, "severing_bars": 1, "objects_rate_curves": 2, "head_map": 2, "edge_curves": 1}
OF_ALL = {"gini_bars": 2, "drop_rate_table": 1, "edit_score_bars": 5, "share_intervals": 1, "restoration_grid": 3}
OF_ALL |= dict.fromkeys(("severing_grid", "objects_rate_grid", "robustness_panel", "total_effects"), 1)
PANELS = OF_ONE | OF_ALL | {"fact_maps": 3}


@pytest.fixture(scope="module")
def given(tiny, tiny_facts):
    """What each figure is given, for one model."""
    facts = [*tiny_facts[:5], tr.Fact("In the old city of {} they all speak", "San Jose", "in")]
    restoration, severing = tr.restore(tiny, facts, window=1, noise=NOISE), tr.sever(tiny, facts, noise=NOISE)
    aie, severed = tr.analysis.aie(restoration), tr.analysis.severed_aie(severing)
    curves = abs(severed.sel(severed=["attn", "mlp"])).rename(
        severed="module", aie="objects_rate", n_facts="n_subjects"
    )
    clean = curves.objects_rate.mean(["module", "layer"])
    rates = curves.assign(exact_rate=curves.low, objects_rate_clean=clean, exact_rate_clean=clean)
    varied = tr.analysis.varied_effects(tr.run(tiny, tr.variations(facts, NOISE)[0], facts))
    return {
        **dict.fromkeys(("restoration_maps", "restoration_grid"), aie),
        **dict.fromkeys(("severing_bars", "severing_grid"), severed),
        **dict.fromkeys(("objects_rate_curves", "objects_rate_grid"), rates),
        "fact_maps": restoration.isel(prompt=0),
        "head_map": tr.knockout_heads(tiny, facts),
        "edge_curves": tr.knockout_edges(tiny, facts),
        "gini_bars": tr.analysis.gini(aie),
        "drop_rate_table": tr.analysis.drop_rate(aie, severing),
        "edit_score_bars": tr.analysis.edit_scores(tr.evaluate(tiny, tr.read_edits("builtin")[:2], generate=False)),
        "share_intervals": tr.analysis.recall_shares({"restoration": restoration, "severing": severing}),
        "robustness_panel": tr.analysis.recall_shares(varied),
        "total_effects": severing,
    }


def as_models(result, count):
    names = [f"deepseek-ai/DeepSeek-R1-Distill-Qwen-{size}B" if size % 2 else f"gpt2-{size}" for size in range(count)]
    return result.isel(model=[0] * count).assign_coords(model=names)


@pytest.mark.parametrize(("name", "count"), [*itertools.product(PANELS, [1]), *itertools.product(OF_ALL, [17])])
def test_a_figure_fits_a_page_and_can_be_read(given, name, count):
    figure = getattr(tr.report, name)(as_models(given[name], count))
    figure.draw_without_rendering()
    width, height = figure.get_size_inches()
    assert width in (3.3, 7) and height <= 9
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 7
    drawn = figure.get_tightbbox()
    assert min(drawn.x0, drawn.y0, width - drawn.x1, height - drawn.y1) > -0.01


@pytest.mark.parametrize(("name", "count"), PANELS.items())
def test_a_figure_draws_on_the_axes_that_it_is_lent(given, name, count):
    figure, draw = Figure((9, 4)), getattr(tr.report, name)
    *lent, other = figure.subplots(1, count + 1)
    assert draw(given[name], ax=lent[0] if count == 1 else np.array(lent)) is figure
    assert all(axes.has_data() or axes.tables for axes in lent) and not other.has_data()
    assert (figure.get_suptitle(), figure.legends, tuple(figure.get_size_inches())) == ("", [], (9, 4))
    with pytest.raises(tr.TraceError, match=f"has {count} panels?, and ax has {count + 1}"):
        draw(given[name], ax=[*lent, other])
    with pytest.raises(tr.TraceError, match="ax is a Figure"):
        draw(given[name], ax=figure)


def test_trace_draws_the_models_own_answer(tiny, tiny_facts):
    fact = tiny_facts[0]
    traced = tr.trace(tiny, fact.prompt, fact.subject, window=1, noise=NOISE)
    assert traced.fact == fact and traced._repr_png_().startswith(b"\x89PNG")
    xr.testing.assert_allclose(traced.dataset, tr.restore(tiny, fact, window=1, noise=NOISE))
    effects = tr.analysis.effects(traced.dataset).indirect.sel(module="mlp")
    np.testing.assert_allclose(traced.figure.axes[2].images[0].get_array(), 100 * effects[0, 0])
    starred = [label.get_text().endswith("*") for label in traced.figure.axes[0].get_yticklabels()]
    assert np.flatnonzero(starred).tolist() == [
        *range(traced.dataset.subject_start.item(), traced.dataset.subject_end.item())
    ]


def test_trace_takes_a_fact_an_object_and_axes(tiny):
    fact, figure = tr.Fact(r"$\x$ of {} is", "Peru", "Lima"), Figure()
    traced = tr.trace(tiny, fact, noise=NOISE, direction="noise", positions="subject_last", ax=figure.subplots(1, 3))
    figure.draw_without_rendering()
    assert (traced.fact, traced.figure, "p_held" in traced.dataset) == (fact, figure, True)
    assert tr.trace(tiny, fact.prompt, "Peru", object="the", noise=NOISE).fact.object == "the"
    for arguments in ((fact, "Peru"), (fact.prompt,)):
        with pytest.raises(tr.TraceError, match="PROMPT, SUBJECT"):
            tr.trace(tiny, *arguments)


def test_the_report_returns_its_path_and_what_it_found(tiny, tmp_path):
    page = tr.report.write(tr.evaluate(tiny, tr.read_edits("builtin")[:2], generate=False), tmp_path)
    assert isinstance(page, Path) and page == tmp_path / "index.html" and f"{page}" == str(tmp_path / "index.html")
    assert (page.edit_scores[1][0], page.sentences) == ("tiny", [])
