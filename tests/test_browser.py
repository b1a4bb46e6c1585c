"""The report in a real browser, as someone reads it who was sent index.html and nothing else."""

import re
import shlex
import shutil
from dataclasses import replace
from datetime import UTC, date, datetime

import families
import numpy as np
import pytest
import xarray as xr
from playwright.sync_api import sync_playwright

import trace_remote as tr
from trace_remote.cli.arguments import build_parser
from trace_remote.report import sections

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

NOISE = tr.Noise(std=1, samples=1)
DEEP = "<b>an-organisation/a-deeper-model-whose-name-has-no-end-and-no-space"
HOSTILE = tr.Fact("</script><img src=x onerror=document.title=1> {} שלום is", "東京", "in")
SOURCE = "my facts; $HOME.csv"
SKIPPED = 510
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]


def planted_restoration(restoration):
    """At the last subject token the MLP peaks in layer 0, and again in layer 7. The hostile fact has two odd cells."""
    effects = 0 * restoration.p_restored
    at_subject = (restoration.module == "mlp") & (restoration.position == restoration.subject_end - 1)
    spread = xr.DataArray(np.linspace(-0.01, 0.01, restoration.sizes["prompt"]), dims="prompt")
    for layer, effect in ((0, 0.3), (7, 0.1)):
        effects += (at_subject & (restoration.layer == layer)) * (effect + spread)
    odd = {"model": DEEP, "prompt": HOSTILE.id, "module": "attn", "position": 2}
    effects.loc[odd | {"layer": 4}], effects.loc[odd | {"layer": 5}] = -0.5175, np.nan
    return restoration.assign(p_restored=effects + restoration.p_corrupted)


def planted_rates(severing, knockout):
    """Objects rates, as if the corpus had only four of the subjects. They need no encoder of words."""
    is_found = xr.DataArray(np.arange(severing.sizes["prompt"]) < 4, dims="prompt")
    clean = (0 * severing.p_clean + 50 + np.arange(severing.sizes["prompt"])).where(is_found)
    blocked = clean + 0 * severing.p_severed - 20 * ((severing.module == "mlp") & (severing.layer == 1))
    rates = {"objects_rate": blocked, "exact_rate": blocked, "objects_rate_clean": clean, "exact_rate_clean": clean}
    found = xr.Dataset(rates, attrs={"corpus": "text.txt", "k": 50, "threshold": 0.7})
    return found.assign_coords(metadata=knockout.metadata)


@pytest.fixture(scope="module")
def results(tiny, tiny_facts, tmp_path_factory):
    deep = tr.load(families.build("gpt2", num_hidden_layers=15), tokenizer=families.tokenizer(), name=DEEP)
    facts = [replace(fact, source=SOURCE) for fact in (*tiny_facts[:11], HOSTILE)]
    unknown = [tr.Fact("{} is", f"N{index}", "unheard of", source=SOURCE) for index in range(SKIPPED)]

    def of_both(experiment, **options):
        return tr.join_models([experiment(model, facts, **options) for model in (tiny, deep)])

    severing, heads = of_both(tr.sever, noise=NOISE), tr.knockout_heads(tiny, facts)
    heads.p_head_zeroed[0, :, 2, 1] += 0.9
    return {
        **tr.known(
            tiny, [*unknown, *facts[:11]], n=11, keep_copies=True, store=tmp_path_factory.mktemp("store")
        ).stored,
        "restoration": planted_restoration(of_both(tr.restore, noise=NOISE)),
        "severing": severing,
        "knockout": planted_rates(severing, of_both(tr.knockout, span=2, top=1)),
        "head_knockout": heads,
        "edge_knockout": tr.knockout_edges(tiny, facts, window=3),
        "lens": tr.lens(tiny, facts),
    }


@pytest.fixture(scope="module")
def drawn():
    """The figures that went into the page, by name."""
    return {}


@pytest.fixture(scope="module")
def file(results, drawn, tmp_path_factory):
    add = sections.Gallery.add
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(
            sections.Gallery, "add", lambda self, name, figure: add(self, name, drawn.setdefault(name, figure))
        )
        written = tr.report.write(results, tmp_path_factory.mktemp("written"))
    alone = tmp_path_factory.mktemp("alone")
    (alone / "elsewhere.html").write_text("<p>Another page")
    return alone / shutil.copy(written, alone)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


def opened(browser, file, **options):
    with browser.new_context(**options) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        yield page
        assert not errors and all(url.startswith(("file:", "data:")) for url in requests)


@pytest.fixture(scope="module")
def page(browser, file):
    yield from opened(browser, file, viewport={"width": 1280, "height": 900})


@pytest.fixture(scope="module")
def phone(browser, file):
    yield from opened(browser, file, viewport={"width": 390, "height": 800}, has_touch=True)


def rows(page, selector):
    """Of the tables there, as dicts by their headers."""
    header, *body = page.eval_on_selector_all(
        f"{selector} tr", "all => all.map(r => [...r.cells].map(c => c.textContent))"
    )
    return [dict(zip(header, row, strict=True)) for row in body]


def row(page, selector, **cells):
    (found,) = (row for row in rows(page, selector) if cells.items() <= row.items())
    return found


def show_hostile_fact(page):
    page.select_option("#model", label=DEEP)
    page.select_option("#fact", label=f"{HOSTILE.prompt} → in")


def test_users_text_stays_text(page):
    show_hostile_fact(page)
    assert page.title() == "Where facts are recalled" and not page.locator("img[src=x]").count()
    assert DEEP in page.inner_text("#total") and "‹東京›" in page.inner_text("#maps")


def test_after_back_the_menus_name_what_is_shown(page, file, results):
    show_hostile_fact(page)
    before = page.inner_text("#maps")
    page.goto(file.with_name("elsewhere.html").as_uri())
    page.go_back()
    model, fact = (page.locator(f"#{menu} option:checked").text_content() for menu in ("model", "fact"))
    assert (model, fact, page.inner_text("#maps")) == (DEEP, f"{HOSTILE.prompt} → in", before)
    clean = float(re.search(r"is ([\d.e-]+)% clean", page.inner_text("#total"))[1])
    assert clean == pytest.approx(
        100 * results["restoration"].p_clean.sel(model=DEEP, prompt=HOSTILE.id).item(), rel=0.06
    )

    page.click("nav a[href='#explorer']")
    page.select_option("#model", label="tiny")
    page.go_back()
    assert page.inner_text("#total").startswith(f"In {page.locator('#model option:checked').text_content()}, for")


def test_a_heading_keeps_the_sign_and_names_the_layers(page):
    show_hostile_fact(page)
    hidden, attention, _ = page.locator(".heading").all_inner_texts()
    assert re.match(r"Attention: strongest −51\.75 points, at “.*”, layers 3 to 5\n", attention)
    assert "covers 3 layers, from 1 below its own to 1 above" in attention and "no effect" in hidden


def test_cells_are_read_by_keyboard(page):
    show_hostile_fact(page)
    page.focus("#fact")
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    assert re.fullmatch(r"Attention at .*, layers 3 to 5: .* an effect of −51\.75 points", page.inner_text("#cell"))
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#cell").endswith("layers 4 to 6: not measured")
    for key in ("Home", "ArrowLeft", "ArrowDown"):
        page.keyboard.press(key)
    assert re.search("layers 0 to 1: .* an effect of 0.00 points", page.inner_text("#cell"))
    assert page.locator(".cursor:visible").count() == 1


def test_cells_are_read_by_tap(phone, results):
    show_hostile_fact(phone)
    fact, cells = results["restoration"].sel(model=DEEP, prompt=HOSTILE.id), phone.locator(".cells").nth(2)
    box, at = cells.bounding_box(), int(fact.subject_end) - 1
    cells.tap(position={"x": box["width"] * 7.5 / 15, "y": box["height"] * (at + 0.5) / int(fact.n_tokens)})
    found = re.fullmatch(r"MLP at .*, layers 6 to 8: restored to ([\d.]+)%.*", phone.inner_text("#cell"))
    assert float(found[1]) == pytest.approx(
        100 * fact.p_restored.sel(module="mlp", position=at, layer=7).item(), abs=0.01
    )
    assert box["width"] > 200 and 0 < phone.locator("#cell").bounding_box()["y"] < 800


def test_a_map_has_a_colour_key_layer_ticks_and_a_frame_around_layer_0(page):
    show_hostile_fact(page)
    attention = page.locator(".map").nth(1)
    assert attention.locator(".ends span").all_inner_texts() == ["−51.75", "0 points", "+51.75"]
    cells, tick = (
        part.bounding_box() for part in (attention.locator(".cells"), attention.locator(".ticks >> text='4'"))
    )
    assert (tick["x"] + tick["width"] / 2 - cells["x"]) / cells["width"] == pytest.approx(4.5 / 15, abs=0.01)
    assert attention.locator(".frame").bounding_box()["width"] / cells["width"] == pytest.approx(2 / 15, abs=0.01)
    pixel = attention.locator("canvas").evaluate("map => [...map.getContext('2d').getImageData(4, 2, 1, 1).data]")
    assert f"(to right, rgb({pixel[0]}, {pixel[1]}, {pixel[2]})" in attention.locator(".ramp").get_attribute("style")


def test_missing_data_does_not_look_like_zero(page):
    show_hostile_fact(page)
    cells = page.locator(".cells").nth(1)
    pixels = cells.locator("canvas").evaluate("map => [...map.getContext('2d').getImageData(5, 2, 2, 1).data]")
    assert (pixels[3], pixels[4:]) == (0, [247, 247, 247, 255])  # the one shows the hatching behind it
    assert "repeating-linear-gradient" in cells.evaluate("cells => getComputedStyle(cells).backgroundImage")
    assert row(page, "#counts", Model=DEEP)["Skipped"] == "n/a"
    assert not [cell for cell in page.locator("td").all_text_contents() if cell.lower() in ("nan", "none nan")]


def test_peaks_are_numbers_with_layers_and_intervals(page):
    for point, mean, layers in (("Peak", 30, "layers 0 to 1"), ("Peak without layer 0", 10, "layers 6 to 8")):
        found = row(page, "#restoration-peaks", Model=DEEP, Module="MLP", Point=point)
        peak, low, high = map(float, re.findall(r"[\d.]+", found["AIE (points) [95% interval]"]))
        assert low < peak == mean < high and (found["Layers"], found["Facts"]) == (layers, "12")
        assert found["Note"] == ("covers layer 0" if point == "Peak" else "")
    dip = row(page, "#knockout-peaks", Model=DEEP, Module="MLP", Point="Lowest")
    assert (dip["Objects rate (%) [95% interval]"][:4], dip["Layers"], dip["Subjects"]) == (
        "31.5",
        "layers 1 to 2",
        "4",
    )
    for section in ("#severing-peaks", "#edge-peaks"):
        assert all(re.fullmatch(r"layers? \d+( to \d+)?", found["Layers"]) for found in rows(page, section))


def test_the_text_names_each_models_window(page):
    said = page.locator(".setting").all_text_contents()
    assert "Each cell of attention or MLP covers its own layer alone (a fifth of the model's 4), in tiny." in said
    assert "Each point covers 2 layers, its own and the one above." in said
    assert "Each point covers 3 layers, from 1 below its own to 1 above." in said


def test_each_number_has_its_own_count_of_facts(page):
    shares = row(page, "details:has(summary:text('by model'))", Model=DEEP)
    assert shares["Restoration"].endswith("on 12 facts") and shares["Knockout"].endswith("on 4 facts")
    assert "4 (4 subjects) in knockout" in row(page, "#counts", Model=DEEP)["Facts measured"]


def test_a_figure_draws_no_interval_where_its_table_has_no_number(page, drawn):
    table = rows(page, "details:has(summary:text('by model'))")
    missing = sum(cell.startswith("n/a") for found in table for cell in found.values())
    (axes,) = drawn["shares"].axes
    assert sum(len(lines.get_segments()) for lines in axes.collections) == 6 - missing
    assert [text.get_text() for text in axes.texts].count("n/a") == missing > 0


def test_the_strongest_heads_include_the_negative_ones(page):
    strongest = rows(page, ".heads")[0]
    assert (strongest["Head"], strongest["Layers"]) == ("1", "layer 2")
    assert float(strongest["Effect (points) [95% interval]"].split()[0]) == pytest.approx(-90, abs=1)


def test_there_is_a_command_that_repeats_the_run(page):
    commands = [build_parser().parse_args(shlex.split(line)[1:]) for line in page.inner_text("#commands").splitlines()]
    (restore, *_), (knockout, *_) = (
        [args for args in commands if args.command == name] for name in ("restore", "knockout")
    )
    assert (restore.facts, restore.n, restore.std, restore.samples, restore.window) == (SOURCE, 12, 1, 1, "fifth")
    assert (knockout.span, commands[-1].command, commands[-1].corpus) == (2, "report", "text.txt")
    assert "No option says “Top tokens kept”" in page.inner_text("#shortfalls")


def test_there_is_a_date_and_a_table_of_contents(page):
    assert 0 <= (datetime.now(UTC).date() - date.fromisoformat(page.inner_text("time"))).days <= 1
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()
    page.click("nav >> text=Knockout")
    assert abs(page.locator("h2:text-is('Knockout')").bounding_box()["y"]) < 50


def test_settings_are_in_words(page):
    names, values = (page.locator(f".settings {cell}").all_text_contents() for cell in ("th", "td"))
    assert {"Precision", "Beginning-of-sequence token", "Each cell covers", "Seed of the noise"} <= set(names)
    assert not [text for text in (*names, *values) if "_" in text or text in ("True", "False")]


def test_every_skipped_fact_is_listed_with_how_many_were_asked(page):
    skipped = f"details:has(summary:text-is('Skipped facts: {SKIPPED} of the {SKIPPED + 11} that were asked'))"
    assert {found["Prompt"] for found in rows(page, skipped)} == {f"N{index} is" for index in range(SKIPPED)}


def test_the_page_alone_has_no_dead_link(page):
    for link in page.eval_on_selector_all("a", "all => all.map(link => link.getAttribute('href').slice(0, 40))"):
        assert link.startswith("data:") or page.locator(link).count() == 1
    for kind, start in (("PDF", b"%PDF"), ("PNG", b"\x89PNG")):
        with page.expect_download() as saving:
            page.click(f"figcaption >> text={kind}")
        assert saving.value.suggested_filename.endswith(kind.lower()) and saving.value.path().read_bytes()[:4] == start


def test_the_page_fits_a_phone(phone):
    show_hostile_fact(phone)
    phone.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
