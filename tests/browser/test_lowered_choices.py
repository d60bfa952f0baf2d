"""The plot of error against file size, for the choices that a fit tried."""

import re

import pytest
from playwright.sync_api import expect

import jitviz as jv
from tests.browser.test_lowered_view import button, part
from tests.lowering.test_metric import changed_classes, network

PROGRAM = """
import os
from tests.lowering.test_metric import cosine_distance, network

forward, samples = network(0)
traced = jv.trace(forward, samples[0])
low = jv.lower(traced, precision="int8-dynamic")

def facts(module):
    module.to_onnx("chosen.onnx")
    worst = max(cosine_distance(module(x), forward(x)) for x in samples)
    return os.path.getsize("chosen.onnx") / 1000, float(worst)

fitted = low.fit_precision(samples, facts(low)[1] / 2, metric=cosine_distance, progress=False)
fitted
"""


def facts_of(point):
    size, error = re.match(r"(\S+) kB, \w+ (\S+),", point.get_attribute("aria-label")).groups()
    return pytest.approx([float(size), float(error)], rel=0.06)


def test_a_click_on_a_choice_gives_the_python_for_that_file(notebook):
    view = notebook.run(PROGRAM)
    plot = part(view, "Error against file size")
    expect(plot).to_contain_text("cosine_distance against file size")
    assert notebook.evaluate("facts(fitted)") == facts_of(plot.locator("[aria-pressed=true]"))

    expect(view.locator(".jv-metric.jv-good")).to_contain_text("cosine_distance")
    expect(view.locator(".jv-verdict")).to_contain_text(re.compile(r"fit keeps .* file of \S+ kB"))
    tolerance = float(view.get_by_label("Tolerance of the fit").input_value())
    assert tolerance == pytest.approx(notebook.evaluate("facts(low)[1] / 2"), rel=1e-4)

    # One that keeps less than the module on screen, and one that the fit gave up on.
    points = plot.locator(".jv-choice")
    labels = [point.get_attribute("aria-label") for point in points.all()]
    given_up = next(index for index, label in enumerate(labels) if "at least" in label)
    for index, choose in ((0, "click"), (given_up, "key")):
        point = points.nth(index)
        point.click() if choose == "click" else point.press("Enter")
        expect(point).to_have_attribute("aria-pressed", "true")
        expect(view.locator(".jv-activity")).to_be_hidden()
        python = view.get_by_label("Python").locator("code").inner_text()
        assert notebook.evaluate(f"facts({python})") == facts_of(point)

    button(view, "Fit to").click()
    expect(view.locator(".jv-metric.jv-good")).to_contain_text("cosine_distance")
    expect(view.locator(".jv-activity")).to_be_hidden()
    python = view.get_by_label("Python").locator("code").inner_text()
    assert notebook.evaluate(f"facts({python})[1]") <= tolerance

    button(view, "Kernels").click()
    expect(plot).to_be_hidden()
    expect(view.locator(".jv-handle[data-handle]").first).to_be_visible()


def test_errors_of_zero_are_plotted_below_the_others(show_offline):
    forward, samples = network(0)
    low = jv.lower(jv.trace(forward, samples[0]), precision="int8-dynamic")
    low.fit_precision(samples, 0, metric=changed_classes, progress=False)
    view = show_offline(low)
    expect(view.locator(".jv-verdict")).to_contain_text("with changed_classes at 0")
    area = view.locator(".jv-choices-area").bounding_box()
    failed, passed = (
        view.locator(f".jv-choice{kind}").first.bounding_box() for kind in ("", ".jv-good")
    )
    assert area["y"] < failed["y"] < passed["y"] < area["y"] + area["height"]
    assert area["x"] < failed["x"] < passed["x"] < area["x"] + area["width"]
