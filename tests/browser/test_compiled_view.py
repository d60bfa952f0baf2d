"""The debug-handle view of `torch.compile`."""

import re

from playwright.sync_api import expect

import jitviz as jv
from tests.browser.test_lowered_view import button, expect_boxes, part, row
from tests.compiled.programs import broken, cancelling, checked, line_of, randn

PROGRAM = """\
import torch

def noisy(x):
    kept = torch.nn.functional.dropout(x.sin(), 0.5)
    print(end="")
    return kept * 2

compiled = jv.inspect_compiled(noisy, torch.ones(64), backend="eager")
compiled
"""


def marked(view, column):
    return part(view, column).locator(".jv-line.jv-marked")


def test_source_kernels_and_code_lead_to_each_other(show_offline):
    view = show_offline(jv.inspect_compiled(broken, (randn(3, 4), randn(4, 4, seed=1))))
    source, code = part(view, "Source"), part(view, "Generated code")
    last = line_of(broken, "cos()")

    source.locator(f'[data-line="{last}"]').click()
    expect(code).to_contain_text("cpp_fused_cos_mul_0(")
    expect(marked(view, "Generated code").first).to_contain_text("out_ptr0")
    expect_boxes(view, "Lowered graph", ["cpp_fused_cos_mul"])

    code.get_by_label("Kernel").select_option("1")
    expect_boxes(view, "Traced graph", ["relu", "sum", "gt"])
    code.locator(".jv-line", has_text=".store(in_out_ptr0").first.click()
    expect(marked(view, "Source")).to_have_text([re.compile(r"relu\(\)")])


def test_a_break_is_marked_in_the_gutter_with_its_reason(show_offline):
    compiled = jv.inspect_compiled(broken, (randn(3, 4), randn(4, 4)), backend="eager")
    view = show_offline(compiled)

    line = part(view, "Source").locator(f'[data-line="{line_of(broken, "if hidden")}"]')
    expect(line.get_by_role("img", name="Graph break")).to_have_attribute(
        "title", re.compile("branch")
    )
    expect(view.locator(".jv-breaks")).to_contain_text("1 graph break")
    (eager,) = compiled.debug_info.to_frame().query("fate == 'eager'").handle
    row(view, eager).click()
    expect(part(view, "Selection")).to_contain_text("runs in eager PyTorch")


def test_a_line_that_only_eager_runs_says_so(show_offline):
    compiled = jv.inspect_compiled(checked, randn(3), backend="eager")
    view = show_offline(compiled)

    line = part(view, "Source").locator(f'[data-line="{line_of(checked, "clamp")}"]')
    expect(line).to_have_attribute("data-note", "unmatched")
    (clamp,) = compiled.debug_info.to_frame().query("op == 'aten.clamp.default'").handle
    row(view, clamp).click()
    expect(part(view, "Selection")).to_contain_text("Not found in the compiled run")


def test_a_comparison_opens_on_the_line_where_the_numbers_part(show_offline):
    x = randn(64).bfloat16()
    compiled = jv.inspect_compiled(cancelling, x)
    compiled.compare(x)
    view = show_offline(compiled)

    expect(view.locator(".jv-verdict")).to_contain_text("Compiled and eager part at add")
    expect(view.locator(".jv-verdict")).to_contain_text("The compiled side is nearer float64")
    expect(marked(view, "Source")).to_have_text([re.compile(r"\+ 256")])


def test_the_buttons_measure_and_none_offers_to_step(notebook):
    view = notebook.run(PROGRAM)

    button(view, "Compare").click()
    expect(view.locator(".jv-output")).to_have_text("Output off by 0")
    button(view, "Profile").click()
    expect(view.locator(".jv-verdict")).to_contain_text("the eager ops that they replaced")
    expect(part(view, "Source").locator('[data-line="6"]')).to_have_attribute(
        "data-note", re.compile("fast|slower")
    )
    expect(button(view, "Debug")).to_be_hidden()
