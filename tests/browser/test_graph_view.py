"""The graph view, on offline pages."""

import itertools
import re
import runpy

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import jitviz as jv
from examples import architectures
from tests.browser.programs import flat_chain, scoped_chain, traced_stack
from tests.views.pictures import Box, Picture
from tests.views.tangles import tangled_trace


def scope_box(view, path):
    return view.locator(f'.jv-box[data-scope="{path}"]')


def open_first_block(view):
    view.get_by_role("button", name="Open blocks.0–11").click()
    view.get_by_role("button", name="Open blocks.0", exact=True).click()


def transform_of(view):
    return view.locator(".jv-world").evaluate("(world) => world.style.transform")


@pytest.mark.also_firefox
def test_opens_on_a_folded_overview_and_loads_nothing(show_offline, page):
    view = show_offline(traced_stack())

    names = view.locator(".jv-box .jv-name")
    expect(names).to_have_text(["x", "embed", "blocks.0–11", "head", "result"])
    expect(view.locator(".jv-box[data-form=repeat]")).to_contain_text("×12")
    expect(scope_box(view, "embed")).to_contain_text("Linear 3→8")
    expect(view.locator(".jv-shape")).to_have_text(["5×3", "5×8", "5×8", "5×2"])
    assert [url for url in page.urls if not url.startswith(("file:", "data:"))] == []


def test_scopes_open_in_place_and_ops_are_coloured_by_kind(show_offline):
    view = show_offline(traced_stack())
    open_first_block(view)

    frame = view.locator('.jv-frame[data-scope="blocks.0"]')
    expect(frame).to_be_visible()
    expect(scope_box(view, "blocks.1")).to_be_attached()
    colour = "(head) => getComputedStyle(head).backgroundColor"
    colours = {
        kind: view.locator(f".jv-box[data-category={kind}] > .jv-head").first.evaluate(colour)
        for kind in ("norm", "product", "activation")
    }
    assert len(set(colours.values())) == 3

    frame.get_by_role("button", name="Fold blocks.0").click()
    expect(scope_box(view, "blocks.0")).to_be_visible()


@pytest.mark.also_firefox
def test_a_click_shows_line_arguments_and_stack(show_offline):
    view = show_offline(traced_stack())
    open_first_block(view)
    scope_box(view, "blocks.0.up").click()

    details = view.locator(".jv-details")
    expect(details.locator(".jv-marked")).to_contain_text("torch.relu(self.up(self.norm(x)))")
    expect(details).to_contain_text("aten.addmm.default")
    expect(details).to_contain_text(re.compile(r"mat2\s*up\.weight\.t\s*float32 8×32"))
    expect(details).to_contain_text(re.compile(r"Time\s*[\d.]+ [µm]?s"))
    expect(view.locator(".jv-crumbs button")).to_have_text(
        ["Stack", "blocks.0–11", "blocks.0", "up"]
    )

    details.locator("section", has_text="Call stack").get_by_role("button").nth(1).click()
    expect(details.locator(".jv-marked")).to_contain_text("x = block(x)")


def test_each_node_shows_its_own_literals(show_offline):
    def program(x):
        for factor in [1, 1.0, True, -0.0, np.float32(0.5), float("inf"), 2**60 + 1]:
            x * factor
        for i in range(2):
            x[i, i + 1 :: 2]

    view = show_offline(jv.trace(program, np.full((2, 5), 2.0)))
    texts = ["1", "1.0", "True", "-0.0", "0.5", "inf", str(2**60 + 1), "(0, 1::2)", "(1, 2::2)"]
    view.get_by_role("button", name="How to draw").click()
    view.get_by_label("Layers and variables").uncheck()

    for node, text in enumerate(texts, start=1):
        view.locator(f'.jv-box[data-node="{node}"]').dispatch_event("click")
        expect(view.locator(".jv-facts .jv-mono")).to_have_text(text)


def test_what_feeds_a_node_and_what_it_feeds_stand_out(show_offline):
    def branches(x, y):
        return np.tanh(np.exp(np.sin(x))), np.cos(y)

    view = show_offline(jv.trace(branches, (np.ones(2), np.ones(2))))
    view.locator(".jv-box", has_text="exp").click()

    expect(view.locator(".jv-box.jv-feeds")).to_have_text(["x", "sin"])
    expect(view.locator(".jv-box.jv-fed")).to_have_text(["tanh", "result[0]"])
    expect(view.locator(".jv-wire.jv-feeds")).to_have_count(2)
    expect(view.locator(".jv-wire.jv-fed")).to_have_count(2)


@pytest.mark.parametrize(
    ("query", "matches"),
    [
        ("op:relu", lambda row: "relu" in row.op),
        ("scope:blocks.3.down", lambda row: row.scope == "blocks.3.down"),
        ("(5, 32)", lambda row: row.shape == (5, 32)),
        ("addmm 5x32", lambda row: row.shape == (5, 32) and "addmm" in row.op),
        ("self.head(x)", lambda row: row.scope == "head"),
    ],
)
def test_search_finds_what_the_frame_has(show_offline, query, matches):
    trace = traced_stack()
    expected = [row.node for row in trace.to_frame().itertuples() if matches(row)]
    view = show_offline(trace)

    view.get_by_role("searchbox").fill(query)
    expect(view.locator(".jv-search-count")).to_have_text(str(len(expected)))
    view.get_by_role("option").first.click()

    expect(view.locator(".jv-box.jv-current")).to_be_in_viewport()
    assert int(view.locator(".jv-box.jv-current").get_attribute("data-node")) in expected


@pytest.mark.also_firefox
def test_graph_scopes_and_source_are_linked(show_offline):
    view = show_offline(traced_stack())
    row = view.get_by_role("treeitem").filter(has_text="blocks.0–11")
    # The block's LayerNorm has 16 parameters, and its two Linears 288 and 264.
    expect(row).to_contain_text(f"{12 * 568 / 1000:.2f}k")

    row.locator(".jv-twisty").click()
    view.get_by_role("treeitem").filter(has_text="blocks.7").click()
    expect(scope_box(view, "blocks.7")).to_have_class(re.compile("jv-current"))
    expect(view.locator(".jv-icicle .jv-selected")).to_have_attribute(
        "title", re.compile("blocks.7")
    )

    scope_box(view, "blocks.6").click()
    expect(view.locator(".jv-marked")).to_contain_text("x = block(x)")
    view.get_by_role("tab", name="Scopes").click()
    expect(view.get_by_role("treeitem", selected=True)).to_contain_text("blocks.6")

    view.locator('.jv-icicle [title^="blocks.0–11"]').click()
    expect(view.locator(".jv-frame.jv-current")).to_contain_text("×12")

    view.get_by_role("tab", name="Details").click()
    view.locator(".jv-line", has_text="return self.head(x)").click()
    expect(scope_box(view, "head")).to_have_class(re.compile("jv-current"))


@pytest.mark.also_firefox
def test_pan_zoom_fit_and_minimap(show_offline, page):
    view = show_offline(traced_stack())
    expect(view.locator(".jv-minimap")).to_be_hidden()
    seen = [transform_of(view)]

    page.mouse.move(100, 300)
    page.mouse.down()
    page.mouse.move(160, 800, steps=3)
    page.mouse.up()
    seen.append(transform_of(view))
    view.locator(".jv-minimap").click()
    seen.append(transform_of(view))
    view.get_by_role("button", name="Zoom in").click()
    seen.append(transform_of(view))
    assert all(a != b for a, b in itertools.pairwise(seen))

    view.get_by_role("button", name="Fit").click()
    assert transform_of(view) == seen[0]


@pytest.mark.also_firefox
def test_keyboard(show_offline, page):
    view = show_offline(traced_stack())
    current = view.locator(".jv-world .jv-current .jv-name")
    view.locator(".jv-box[data-form=input]").click()

    for key, name in [
        ("ArrowDown", "embed"),
        ("ArrowDown", "blocks.0–11"),
        ("Enter", "blocks.0–11"),
        ("ArrowDown", "blocks.0"),
        ("ArrowRight", "blocks.1"),
        ("Backspace", "blocks.0–11"),
    ]:
        page.keyboard.press(key)
        expect(current).to_have_text(name)
    page.keyboard.press("Escape")
    expect(current).to_have_count(0)
    page.keyboard.press("/")
    expect(view.get_by_role("searchbox")).to_be_focused()


@pytest.mark.parametrize("name", ["unet", "lstm", "simulation"])
def test_the_view_folds_as_its_pictures_do(show_offline, page, tmp_path, name):
    trace = architectures.TRACES[name]()
    trace.to_svg(tmp_path / "drawn.svg")
    view = show_offline(trace)
    view.get_by_role("button", name="How to draw").click()
    with page.expect_download() as download:
        view.get_by_role("button", name="Save as SVG").click()

    for path in (tmp_path / "drawn.svg", download.value.path()):
        first_words = [text.split()[0] for text in Picture(path.read_bytes()).texts]
        expect(view.locator(".jv-box")).to_have_text(
            [re.compile(f"^{re.escape(word)}") for word in first_words]
        )


def test_plumbing_and_ops_show_when_asked_for_or_selected(show_offline):
    def program(x):
        y = torch.tanh(x).flatten()
        return layer(y)

    layer = torch.nn.ReLU()
    view = show_offline(jv.trace(program, torch.ones(2, 3)))
    names = view.locator(".jv-box .jv-name")
    expect(names).to_have_text(["x", "tanh", "layer", "result"])

    view.get_by_role("searchbox").fill("op:view")
    view.get_by_role("option").first.click()
    expect(view.locator(".jv-box.jv-current")).to_have_text("y =view")

    view.get_by_role("button", name="How to draw").click()
    expect(view.get_by_label("Plumbing")).to_be_checked()
    view.get_by_label("Layers and variables").uncheck()
    expect(names).to_have_text(["x", "tanh", "relu", "result", "view"])
    view.get_by_label("Plumbing").uncheck()
    expect(names).to_have_text(["x", "tanh", "relu", "result"])


@pytest.mark.also_firefox
def test_markup_in_names_and_source_stays_text(show_offline):
    name = "<b>x</b></script><img src=x>"
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()))
    view = show_offline(jv.trace(model, torch.ones(2)))

    view.get_by_role("searchbox").fill("tanh")
    view.get_by_role("option").first.click()

    expect(view.locator(".jv-frame .jv-name")).to_have_text(name)
    expect(view.locator(".jv-details")).to_contain_text(name)
    expect(view.locator("img, .jv-name b")).to_have_count(0)


@pytest.mark.parametrize("text", ["<img src=x>&amp;'\"</title>$views", "層 שכבה 😀"])
def test_odd_text_stays_text_in_inputs_source_errors_and_diffs(show_offline, page, tmp_path, text):
    source = tmp_path / "odd.py"
    source.write_text(
        "def program(given, fails):\n"
        f"    y = -given[next(iter(given))]  # {text}\n"
        "    if fails:\n"
        f"        raise ValueError(*given)  # {text}\n"
        "    return dict.fromkeys(given, +y)\n",
        encoding="utf-8",
    )
    program = runpy.run_path(str(source))["program"]
    program.__name__ = program.__qualname__ = text
    given = {text: np.ones(2)}
    whole = jv.trace(program, (given, False))
    with pytest.raises(ValueError, match=re.escape(text)):
        jv.trace(program, (given, True))
    failed = jv.last_trace()

    failed.to_html(tmp_path / "failed.html")
    page.goto((tmp_path / "failed.html").as_uri())
    expect(page).to_have_title(text)
    expect(page.get_by_role("alert")).to_contain_text(f"ValueError: {text}")
    expect(page.locator(".jv-marked")).to_contain_text(f"# {text}")
    expect(page.locator(".jv-box[data-form=input]")).to_have_text(f"given[{text!r}]")
    expect(page.locator("img")).to_have_count(0)

    view = show_offline(whole, against=failed)
    expect(view.locator(".jv-lines").first).to_contain_text(f"# {text}")
    view.get_by_role("button", name="Structure").click()
    view.locator(".jv-box", has_text="negative").first.click()
    expect(view.locator(".jv-caption")).to_contain_text([f"# {text}"] * 2)
    expect(view.locator(".jv-crumbs")).to_contain_text([text] * 2)
    expect(page.locator("img")).to_have_count(0)


def test_an_empty_trace_shows(show_offline):
    view = show_offline(jv.trace(lambda: None))
    expect(view.locator(".jv-status")).to_contain_text("0 nodes")
    expect(view.get_by_role("alert")).to_have_count(0)


GEOMETRY = """(root) => ({
    boxes: [...root.querySelectorAll('.jv-box')].map(({style}) =>
        [style.left, style.top, style.width, style.height].map(parseFloat)),
    points: [...root.querySelectorAll('.jv-wire')].flatMap((wire) =>
        Array.from({length: 40}, (_, step) => {
            const {x, y} = wire.getPointAtLength(wire.getTotalLength() * step / 40);
            return [x, y];
        })),
})"""


@pytest.mark.parametrize("seed", range(4))
def test_no_box_overlaps_another_or_a_wire(show_offline, page, seed):
    trace = tangled_trace(seed)
    view = show_offline(trace)
    expect(view.locator(".jv-box").first).to_be_attached()
    while (closed := view.locator(".jv-box .jv-toggle")).count():
        closed.first.dispatch_event("click")

    geometry = view.evaluate(GEOMETRY)
    assert len(geometry["boxes"]) == len(trace.graph) + 1
    assert geometry["points"]
    expect(view.locator(".jv-wire")).to_have_count(sum(len(n.inputs) for n in trace.graph) + 1)
    for (x, y, width, height), other in itertools.permutations(geometry["boxes"], 2):
        assert not (x <= other[0] < x + width and y < other[1] + other[3] and other[1] < y + height)
    for x, y, width, height in geometry["boxes"]:
        assert not [
            p for p in geometry["points"] if x < p[0] < x + width and y + 1 < p[1] < y + height - 1
        ]


@pytest.mark.parametrize("make", [flat_chain, scoped_chain])
def test_a_large_graph_draws_few_boxes(show_offline, make):
    view = show_offline(make(20_000))
    expect(view.locator(".jv-node-count")).to_have_text(re.compile("20,00[12] nodes"))

    view.get_by_role("searchbox").fill("op:cumsum")
    view.get_by_role("option").first.click()
    expect(view.locator(".jv-box.jv-current")).to_have_text("cumsum")
    view.get_by_role("searchbox").fill("op:tanh")
    view.get_by_role("option").nth(3).click()

    expect(view.locator(".jv-box.jv-current")).to_be_in_viewport()
    assert view.locator(".jv-box").count() < 300


def test_a_graph_opens_with_its_fault_in_the_middle_at_any_size(show_offline, page):
    model = architectures.UNet()
    model.merges[1][3].weight.data[0] = float("nan")
    page.set_viewport_size({"width": 300, "height": 260})
    view = show_offline(jv.trace(model, torch.ones(2, 3, 32, 32), stats=True))
    expect(view.locator(".jv-birth")).to_be_attached()

    is_central = """() => {
        const box = document.querySelector('.jv-birth').getBoundingClientRect();
        const port = document.querySelector('.jv-viewport').getBoundingClientRect();
        return [['x', 'width'], ['y', 'height']].every(([at, size]) =>
            Math.abs(box[at] + box[size] / 2 - port[at] - port[size] / 2) < port[size] / 3);
    }"""
    for width, height in [(1000, 560), (420, 700)]:
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_function(is_central)


@pytest.mark.parametrize("width", [380, 620, 930])
def test_the_toolbar_and_status_fit_a_narrow_tab(show_offline, page, width):
    page.set_viewport_size({"width": width, "height": 600})
    view = show_offline(architectures.lstm())
    view.get_by_role("searchbox").fill("op:sigmoid_")
    view.get_by_role("option").nth(5).click()

    parts = view.locator(":is(.jv-toolbar, .jv-status) > :visible").all()
    places = [part.bounding_box() for part in parts]
    boxes = [Box("", p["x"], p["y"], p["x"] + p["width"], p["y"] + p["height"]) for p in places]
    assert len(boxes) > 1
    assert not [(a, b) for a, b in itertools.combinations(boxes, 2) if a.overlaps(b)]
    assert all(Box("", 0, 0, width, 600).encloses(box) for box in boxes)
    expect(view.locator(".jv-crumbs button").last).to_be_in_viewport(ratio=0.9)
    expect(view.locator(".jv-box.jv-current")).to_be_in_viewport(ratio=0.9)
