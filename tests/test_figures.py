"""Every figure fits a paper, or draws on the axes that it is lent; and `tr.trace` draws one fact."""

import itertools
from pathlib import Path

import families
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.text import Text

import trace_remote as tr
from trace_remote.cli import views
from trace_remote.report.gallery import Gallery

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
    rates = rates.assign_coords(
        window=("model", [2]), first_layer=rates.layer, last_layer=(rates.layer + 1).clip(max=3)
    )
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


def words(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def marked(axes, label):
    """The (row, layer) of each mark."""
    return {(row, layer) for line in axes.lines if line.get_label() == label for layer, row in line.get_xydata()}


def frame(axes):
    (box,) = (patch.get_bbox() for patch in axes.patches if patch.get_label() == "Covers layer 0")
    return box.x0, box.x1


@pytest.fixture(scope="module")
def deep():
    return tr.load(families.build("gpt2", num_hidden_layers=15), tokenizer=families.tokenizer(), name="deep")


@pytest.fixture(scope="module")
def planted(tiny, deep):
    """Twelve facts whose effects are 0, but for some cells of the MLP at the last subject token."""
    facts = [tr.Fact("{} is", name, "in") for name in "ABCDEFGHI"] + [tr.Fact("In {} is", name, "a") for name in "JKL"]
    results = tr.join_models([tr.restore(model, facts, noise=NOISE) for model in (tiny, deep)])
    effects = xr.zeros_like(results.p_restored.sel(module="mlp", position=0, drop=True))
    effects[:, :, 0] = 0.5 + 0.01 * np.arange(12)  # sound
    effects[:, :, 1] = [0.01] * 11 + [0.9]  # one odd fact
    effects[:, :, 2] = [0.4, -0.2] * 6  # a mean of 0.1, which may be zero
    effects[:, :, 3] = [0.01] * 11 + [-0.9]  # one odd fact turns the sign
    effects[1, :, 7] = 0.2 + 0.01 * np.arange(12)
    there = (results.module == "mlp") & (results.position == results.subject_end - 1)
    results["p_restored"] = 0 * results.p_restored + results.p_corrupted + effects.where(there, 0)
    return results


def test_a_cell_knows_its_layers_in_each_model(planted, tiny):
    aie = tr.analysis.aie(planted)
    assert aie.window.transpose("model", "module").values.tolist() == [[1, 1, 1], [1, 3, 3]]
    cells = aie.sel(model="deep", module="attn", layer=[0, 1, 2, 14])
    assert (cells.first_layer.values.tolist(), cells.last_layer.values.tolist()) == ([0, 0, 1, 13], [1, 2, 3, 14])
    assert aie.first_layer.sel(model="tiny", layer=4).isnull().all()
    gini = tr.analysis.gini(planted).sel(module="mlp")
    assert (gini.last_layer.values.tolist(), gini.n_facts.values.tolist()) == ([0, 1], [12, 12])
    fact = tr.Fact("In {} they", "Peru", "speak", source="builtin")
    heads = tr.analysis.head_effects(tr.knockout_heads(tiny, fact, window=2))
    edges = tr.analysis.edge_effects(tr.knockout_edges(tiny, fact, window=3))
    assert (heads.first_layer.values.tolist(), heads.last_layer.values.tolist()) == ([[0, 0, 1, 2]], [[0, 1, 2, 3]])
    assert (edges.first_layer.values.tolist(), edges.last_layer.values.tolist()) == ([[0, 0, 1, 2]], [[1, 2, 3, 3]])
    assert "Layer L. Patched: layers L−1 to L" in words(tr.report.head_map(heads))
    assert "Layer L. Cut: layers L−1 to L+1" in words(tr.report.edge_curves(edges))


def test_peaks_have_their_layers_intervals_and_facts(planted):
    def peak(**options):
        found = tr.analysis.peaks(planted, **options).sel(model="deep", module="mlp", role="subject_last")
        assert found.low < found.peak < found.high and found.n_facts == 12
        return [float(found[name]) for name in ("peak", "peak_layer", "first_layer", "last_layer")]

    assert peak() == pytest.approx([0.555, 0, 0, 1], abs=1e-6)
    assert peak(without_layer_0=True) == pytest.approx([0.255, 7, 6, 8], abs=1e-6)
    assert peak(lowest=True) == pytest.approx([-0.79 / 12, 3, 2, 4], abs=1e-6)
    nothing = tr.analysis.peaks(tr.analysis.aie(planted).sel(layer=[0]), without_layer_0=True)
    assert nothing.peak.isnull().all() and nothing.first_layer.isnull().all()


def test_one_odd_fact_makes_no_unmarked_feature(planted):
    aie = tr.analysis.aie(planted)
    roles = list(aie.dropna("role", how="all", subset=["aie"]).role.values)
    row = roles.index("subject_last")
    one, several = tr.report.restoration_maps(aie.sel(model="deep")), tr.report.restoration_grid(aie)
    for figure, axes in ((one, one.axes[2]), (several, several.axes[2]), (several, several.axes[5])):
        assert {layer for at, layer in marked(axes, "Rests on one fact") if at == row} == {1, 3}
        assert {layer for at, layer in marked(axes, "95% interval includes zero") if at == row} == {2}
        assert {"Rests on one fact", "95% interval includes zero", "† Under 10 facts"} <= set(words(figure.legends[0]))
    assert {"Last subject token (n=12)", "Before the subject (n=3†)"} <= set(words(one))
    assert {"n=12", "n=3†"} <= set(words(several))


def test_the_cells_that_cover_layer_0_are_framed(planted):
    aie = tr.analysis.aie(planted)
    one, several = tr.report.restoration_maps(aie.sel(model="deep")), tr.report.restoration_grid(aie)
    fact = tr.report.fact_maps(planted.sel(model="deep").isel(prompt=0))
    for panels in (one.axes[:3], several.axes[3:6], fact.axes[:3]):
        assert [frame(axes) for axes in panels] == [(-0.5, 0.5), (-0.5, 1.5), (-0.5, 1.5)]
    assert one.axes[2].get_xlabel() == fact.axes[2].get_xlabel() == "Layer L\nRestored: layers L−1 to L+1"
    assert "deep. A cell of attention or MLP covers layers L−1 to L+1" in words(several)
    assert "peak: layers 0 to 1" in words(tr.report.gini_bars(aie))
    some = tr.report.restoration_maps(aie.sel(model="deep", layer=[5, 7])).axes[2]
    assert some.get_xlim() == (4.5, 7.5) and some.images[0].get_array().mask[:, 1].all()


def test_the_strongest_heads_have_either_sign_and_their_marks(given):
    heads = given["head_map"].copy(deep=True)
    heads["p_head_zeroed"] = 0 * heads.p_head_zeroed + heads.p_clean
    heads.p_head_zeroed[0, :, 2, 1] += 0.5
    heads.p_head_zeroed[0, 0, 3, 0] -= 0.9
    grid, ranking = tr.report.head_map(heads).axes[:2]
    assert [label.get_text() for label in ranking.get_yticklabels()[:2]] == ["layer 2, head 1", "layer 3, head 0"]
    assert [bar.get_width() for bar in ranking.patches[:2]] == pytest.approx([-50, 15], abs=1e-3)
    assert marked(grid, "Rests on one fact") == {(0, 3)} and len(marked(ranking, "Rests on one fact")) == 1


def test_what_is_missing_is_not_drawn_as_a_number(given):
    shares = given["share_intervals"].copy(deep=True)
    shares.attn_share[:], shares.low[:], shares.high[:] = [[np.nan, 20]], [[0, 10]], [[100, 30]]
    figure = tr.report.share_intervals(shares)
    drawn = [line[:, 0].tolist() for lines in figure.axes[0].collections for line in lines.get_segments()]
    assert drawn == [[10, 30]] and words(figure).count("n/a") == 1
    scores = given["edit_score_bars"]
    assert words(tr.report.edit_score_bars(scores.assign(PS=np.nan * scores.PS))).count("n/a") == 1
    aie = given["restoration_maps"]
    aie = aie.assign(aie=aie.aie.where(aie.module != "attn"))
    assert words(tr.report.gini_bars(aie)).count("n/a") == 2
    assert "Not measured" in words(tr.report.restoration_maps(aie).legends[0])


def test_the_terminal_names_the_layers_and_keeps_the_sign(planted, capsys):
    fact = planted.sel(model=["deep"]).isel(prompt=[0]).copy(deep=True)
    fact.p_restored[0, 0, 2, 0, 9] -= 0.8
    fact.p_restored[0, 0, 1, 0, 0] = np.nan
    views.show_trace(fact)
    shown = capsys.readouterr().out
    assert "mlp: strongest -80 points" in shown and "in layers 8 to 10" in shown and "???" in shown
    assert shown.count("Each cell covers 3 layers, from 1 below its own to 1 above.") == 2
    assert [line.count("^") for line in shown.splitlines() if set(line) == {" ", "^"}] == [3, 6, 6]


def test_the_same_figure_gives_the_same_files(given, tmp_path, monkeypatch):
    """The page holds its figures, and is the same whenever it is written in one day."""
    saved = []
    for now in ("0", "100"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", now)
        saved.append(Gallery(tmp_path).add("drop", tr.report.drop_rate_table(given["drop_rate_table"])))
    assert saved[0] == saved[1]
