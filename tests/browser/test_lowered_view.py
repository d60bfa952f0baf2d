"""The debug-handle view, in JupyterLab and as an offline page."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import jitviz as jv
from tests.importers.models import Net
from tests.importers.test_executorch import files  # noqa: F401
from tests.lowering import models
from tests.lowering.models import ConvNet, Overflowing, Stem, Tagger, line_of, randn, seeded

# In fp16 the square on line 4 overflows, and the result is finite and wrong.
PROGRAM = """\
def layer(x, weight):
    hidden = x @ weight
    with jv.scope("norm"):
        square = hidden * hidden
        size = np.sqrt(square.mean(axis=-1, keepdims=True))
    return np.tanh(hidden / size)

rng = np.random.default_rng(0)
x = rng.normal(size=(3, 8)).astype(np.float32)
weight = rng.normal(scale=300, size=(8, 5)).astype(np.float32)
traced = jv.trace(layer, (x, weight))
low = jv.lower(traced, precision="fp16")

def handles(line):
    frame = low.debug_info.to_frame()
    return frame.handle[(frame.line == line) & (frame.fate == "kernel")].tolist()

def error_of(module):
    exact = layer(x, weight)
    return float(np.linalg.norm(module(x, weight) - exact) / np.linalg.norm(exact))
"""


def part(view, name):
    return view.get_by_role("region", name=name, exact=True)


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def row(view, handle):
    return view.locator(f'.jv-handle[data-handle="{handle}"]')


def expect_lines(view, lines, kind="jv-marked"):
    expect(view.locator(f".jv-line.{kind} .jv-line-number")).to_have_text(list(map(str, lines)))


def expect_boxes(view, graph, names, kind=":is(.jv-selected, .jv-current)"):
    boxes = part(view, graph).locator(f".jv-box{kind}")
    one_of_them = re.compile(f"^({'|'.join(map(re.escape, names))})$")
    expect(boxes.locator(".jv-name")).to_have_text([one_of_them] * len(names))
    assert sorted(boxes.locator(".jv-name").all_inner_texts()) == sorted(names)


def shown_error(view):
    expect(view.locator(".jv-output")).to_be_visible()
    return float(view.locator(".jv-output").inner_text().split()[-1])


@pytest.fixture(scope="module")
def conv_low():
    return jv.lower(jv.trace(seeded(ConvNet), randn(2, 3, 8, 8)))


@pytest.fixture(scope="module")
def compared():
    low = jv.lower(jv.trace(seeded(Overflowing), randn(3, 8)), "interpreter", precision="fp16")
    return low, low.compare(randn(3, 8))


STEM_LINES = [line_of(Stem, text) for text in ("self.conv(x)", "self.norm(x)", "x.relu()")]


@pytest.mark.also_firefox
def test_a_fused_kernel_leads_to_its_ops_lines_and_handles(show_offline, conv_low):
    kernel = next(conv_low.kernels().itertuples())
    view = show_offline(conv_low)

    fused = part(view, "Lowered graph").locator('.jv-box[data-node="0"]')
    expect(fused).to_contain_text("convolution + batch_norm + relu")
    fused.click()

    expect_lines(view, STEM_LINES)
    expect_boxes(view, "Traced graph", ["convolution", "batch_norm", "relu"])
    expect(view.locator('.jv-handle[aria-selected="true"]')).to_have_count(len(kernel.handles))
    for handle in kernel.handles:
        expect(row(view, handle)).to_contain_text(kernel.kernel)


def test_a_handle_or_an_op_lights_its_kernel_and_what_was_fused_with_it(show_offline, conv_low):
    kernel = next(conv_low.kernels().itertuples())
    convolution, norm, _ = sorted(kernel.handles)
    view = show_offline(conv_low)

    row(view, norm).click()
    expect_lines(view, STEM_LINES[1:2])
    expect_lines(view, STEM_LINES[::2], "jv-fused")
    expect_boxes(view, "Lowered graph", [kernel.op_type])

    part(view, "Selection").get_by_role("button", name=f"convolution {convolution}").click()
    expect_lines(view, STEM_LINES[:1])
    row(view, norm).click()
    part(view, "Traced graph").locator(f'.jv-box[data-node="{convolution}"]').click()
    expect(row(view, norm)).to_have_class(re.compile("jv-fused"))


def test_a_line_lights_every_kernel_that_ran_from_it(show_offline, conv_low):
    view = show_offline(conv_low)
    view.locator(f'.jv-line[data-line="{STEM_LINES[2]}"]').click()
    # Its three kernels are all of one scope.
    expect(part(view, "Lowered graph").locator(".jv-current[data-scope]")).to_have_attribute(
        "data-scope", "stems"
    )
    expect(part(view, "Selection")).to_contain_text("3 handles")


def test_it_opens_at_the_overflow_and_the_plot_and_table_lead_elsewhere(show_offline, compared):
    low, frame = compared
    view = show_offline(low)

    expect(view.locator(".jv-verdict")).to_contain_text("first comes from mul in norm")
    expect_lines(view, [line_of(models.RmsNorm, "x * x")])
    expect(button(view, "Keep in fp32")).to_have_count(0)  # there is no kernel to ask

    plot = view.get_by_role("img", name="Error in running order")
    plot.click(position={"x": plot.bounding_box()["width"] - 15, "y": 30})
    expect(row(view, frame.handle.iloc[-1])).to_have_attribute("aria-selected", "true")

    view.get_by_label("Filter handles").fill("addmm")
    view.get_by_role("columnheader", name="Error", exact=True).click()
    products = frame[frame.op == "aten.addmm.default"].sort_values("error", ascending=False)
    expect(view.locator("[data-handle]")).to_have_count(len(products))
    tops = [row(view, handle).bounding_box()["y"] for handle in products.handle]
    assert tops == sorted(tops)
    shown = row(view, products.handle.iloc[0]).get_by_role("gridcell").last.inner_text()
    assert float(shown) == pytest.approx(products.error.iloc[0], rel=0.06)


def test_boxes_are_coloured_by_error_time_or_precision(show_offline):
    traced = jv.trace(seeded(Overflowing), randn(3, 8))
    low = jv.lower(traced, "interpreter", precision="fp16", keep_fp32=["grow"])
    low.compare(randn(3, 8))
    low.profile(randn(3, 8))
    view = show_offline(low)
    notes = part(view, "Lowered graph").locator(".jv-box:has(.jv-name:text-is('mul')) .jv-note")

    for measure, text in [("Time", r"\d [µm]?s"), ("Precision", "fp16"), ("Error", "not finite")]:
        view.get_by_label("Colour by").select_option(label=measure)
        expect(notes.first).to_have_text(re.compile(text))
    expect(part(view, "Running order")).to_contain_text("1 fp32")


def test_a_debug_file_shows_each_method(show_offline, tmp_path):
    ids = torch.tensor([[1, 2, 3]])
    low = jv.lower(jv.trace_module(seeded(Tagger), {"forward": ids, "embed": ids}))
    low.save(tmp_path / "m.jvm")
    last = low.kernels().query("method == 'embed'").iloc[-1]

    view = show_offline(jv.load(tmp_path / "m.jvdebug"))
    view.get_by_label("Method").select_option("embed")
    row(view, last.handles[-1]).click()

    expect_lines(view, [line_of(Tagger, ".sum(1)")])
    expect_boxes(view, "Lowered graph", [last.op_type])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_imported_onnx_model_has_graphs_and_no_source(show_offline, tmp_path):
    image = randn(2, 3, 8, 8)
    torch.onnx.export(seeded(ConvNet), (image,), tmp_path / "m.onnx", dynamo=False)
    low = jv.lower(jv.load(tmp_path / "m.onnx"), precision="int8", calibration=[image.numpy()])
    frame = low.compare(image.numpy())

    view = show_offline(low)
    row(view, frame.handle[frame.op.str.endswith("Relu")].iloc[0]).click()

    expect(part(view, "Source")).to_be_hidden()
    expect_boxes(view, "Lowered graph", ["QLinearConv"])
    assert 0 < shown_error(view) < 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_lite_archives_handles_lead_to_their_lines(show_offline, tmp_path):
    path = tmp_path / "m.ptl"
    torch.jit.script(Net())._save_for_lite_interpreter(str(path), _save_mobile_debug_info=True)
    info = jv.load(path, trust=True)
    relu = next(info.to_frame().query("op == 'aten::relu'").itertuples())

    view = show_offline(info)
    view.get_by_label("Filter handles").fill("relu")
    row(view, relu.handle).click()

    expect(view.locator(".jv-line.jv-marked")).to_contain_text("torch.relu(self.linear(x)) + x")
    expect_lines(view, [relu.line])


def test_an_etrecord_shows_its_delegate_with_its_ops_and_time(show_offline, files):  # noqa: F811
    info = jv.load(files / "xnn.etrecord", trust=True, etdump=files / "xnn.etdump")
    delegated = info.to_frame().dropna(subset="delegate")

    view = show_offline(info)
    delegate = part(view, "Lowered graph").locator(".jv-box", has_text="XnnpackBackend")
    delegate.click()

    for handle in delegated.handle[:3]:
        expect(row(view, handle)).to_have_attribute("aria-selected", "true")
    expect_lines(view, sorted(set(delegated.line[delegated.file == delegated.file.iloc[0]])))
    time, unit = delegate.locator(".jv-note").inner_text().split()
    microseconds = float(time) * {"µs": 1, "ms": 1e3, "s": 1e6}[unit]
    assert microseconds == pytest.approx(delegated.time_us.iloc[0], rel=0.01)


def test_an_overview_has_the_worst_kernels_and_their_lines(show_offline, compared, monkeypatch):
    from jitviz.views.lowered import info_feed

    low, _ = compared
    overview = info_feed.InfoFeed(low.debug_info)
    monkeypatch.setattr(info_feed, "OVERVIEW_KERNELS", 2)
    data = overview.overview()
    monkeypatch.setattr(info_feed.InfoFeed, "read", lambda self: (data, None))

    view = show_offline(low.debug_info)

    expect(view).to_contain_text(f"keeps only 2 of {len(low.kernels())} kernels")
    expect_lines(view, [line_of(models.RmsNorm, "x * x")])


def test_markup_in_names_stays_text(show_offline):
    def program(x):
        with jv.scope("<img src=x onerror=alert(1)>"):
            return np.exp(x) * 2

    view = show_offline(jv.lower(jv.trace(program, np.ones(3, np.float32)), "interpreter"))
    expect(view.locator("[data-handle]").first).to_contain_text("<img src=x")
    expect(view.locator("img")).to_have_count(0)


@pytest.mark.also_firefox
def test_breakpoints_and_steps_go_both_ways(notebook):
    notebook.run(PROGRAM)
    view = notebook.run("debugger = low.debug(x, weight)\ndebugger")
    status = view.get_by_role("status")
    expect_lines(view, [2], "jv-next")

    gutter = button(view, "Breakpoint at line 4")
    gutter.click()
    expect(gutter).to_have_attribute("aria-pressed", "true")
    button(view, "Resume").click()
    expect(status).to_contain_text("Breakpoint before")
    expect_lines(view, [4], "jv-next")
    expect_boxes(view, "Lowered graph", ["Mul"], ".jv-next")
    assert notebook.evaluate("list(debugger.current) == handles(4)")
    notebook.wait_until("jv.show(debugger).selection == handles(4)")

    button(view, "Step").click()
    expect_lines(view, [5], "jv-next")
    overflows = notebook.evaluate("int((abs(x @ weight) > 256).sum())")
    infinite = view.locator(".jv-sides tr", has_text="Infinite")
    expect(infinite.locator("td")).to_have_text([str(overflows), "0"])

    button(view, "Step over").click()
    expect_lines(view, [6], "jv-next")
    notebook.run("debugger.resume()")
    expect(status).to_have_text("Finished")
    expect(button(view, "Step")).to_be_disabled()

    gutter.click()
    view.get_by_label("Stop at NaN").check()
    button(view, "Restart").click()
    button(view, "Resume").click()
    expect(status).to_contain_text("Not finite after Mul")
    assert notebook.evaluate("[debugger.breakpoints, debugger.reason]") == [[], "nonfinite"]

    handle = notebook.evaluate("handles(5)[0]")
    notebook.run(f"debugger.break_at({handle})")
    expect(button(view, f"Breakpoint at handle {handle}")).to_have_attribute("aria-pressed", "true")


def test_keeping_a_selection_in_fp32_mends_it_as_the_python_does(notebook):
    notebook.run(PROGRAM)
    view = notebook.run("view = jv.show(low)\nview")
    notebook.run("low.compare(x, weight);")
    before = notebook.evaluate("error_of(low)")
    assert shown_error(view) == pytest.approx(before, rel=0.06)

    notebook.run("view.selection = handles(2)")
    expect_lines(view, [2])
    view.get_by_label("Filter handles").fill("norm")
    view.get_by_label("Filter handles").press("Enter")
    notebook.wait_until("view.selection == handles(4) + handles(5)")
    button(view, "Keep in fp32").click()

    expect(view.locator(".jv-output.jv-good")).to_be_visible()
    code = view.locator(".jv-python code").inner_text()
    assert code == 'jv.lower(traced, precision="fp16", keep_fp32=["norm"])'
    assert shown_error(view) == pytest.approx(notebook.evaluate(f"error_of({code})"), rel=0.06)
    assert notebook.evaluate("[error_of(low), low.keep_fp32]") == [before, []]

    expect(button(view, "Back to fp16")).to_be_visible()
    button(view, "Before").click()
    expect(view.locator(".jv-output.jv-bad")).to_be_visible()
    button(view, "Discard").click()

    view.get_by_label("Tolerance of the fit").fill("0")
    button(view, "Fit to").click()
    expect(view.get_by_role("alert")).to_contain_text("no keep_fp32 meets the tolerance")


def test_it_fills_in_while_a_cell_runs_and_outlives_its_kernel(notebook, lab):
    notebook.run(PROGRAM)
    shown = notebook.add("low")
    view = notebook.run(shown)
    expect(view).to_contain_text("this view fills in")
    gate = lab.files / f"{notebook.path.stem}.gate"
    notebook.run(
        "import pathlib, time\n"
        "def held(samples):\n"
        "    yield from samples\n"
        f"    while not pathlib.Path({gate.name!r}).exists():\n"
        "        time.sleep(0.05)"
    )

    notebook.start(notebook.add("low.compare_many(held([(x, weight)]));"))
    expect(view.locator(".jv-activity")).to_have_text("Comparing…")
    expect(view.locator(".jv-verdict")).to_contain_text("first comes from multiply in norm")
    gate.touch()
    notebook.finish()
    expect(view.locator(".jv-activity")).to_be_hidden()

    notebook.run("low.profile(x, weight);")
    expect(view.get_by_role("img", name="Time in running order")).to_be_visible()
    notebook.run("fitted = low.fit_precision([(x, weight)], progress=False)")
    kept = notebook.evaluate("len(fitted.keep_fp32)")
    expect(view.locator(".jv-verdict")).to_contain_text(f"the fit keeps {kept} handle")

    notebook.run(shown)
    notebook.save()
    notebook.kernel("shutdown")
    with lab.notebook(notebook.page, name=notebook.path.name) as reopened:
        view = reopened.cell(shown).locator(".jv-root")
        view.locator('.jv-line[data-line="5"]').click()
        expect_boxes(view, "Lowered graph", ["ReduceMean", "Sqrt"])
        expect(view.locator(".jv-python")).to_contain_text("jv.lower(traced")
