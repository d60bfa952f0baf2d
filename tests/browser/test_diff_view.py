import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import jitviz as jv
from tests.browser.programs import Stack, traced_stack


def test_an_inserted_layer_is_marked_and_selection_is_linked(notebook):
    view = notebook.run(
        "import torch\nfrom torch import nn\n"
        "first, last, x = nn.Linear(4, 4), nn.Linear(4, 2), torch.ones(1, 4)\n"
        "before = jv.trace(nn.Sequential(first, last), x)\n"
        "after = jv.trace(nn.Sequential(first, nn.Tanh(), last), x)\n"
        "view = jv.show(before, against=after)\nview"
    )
    view.get_by_role("button", name="Structure").click()
    left, right = view.locator(".jv-half").first, view.locator(".jv-half").last
    expect(view.locator(".jv-totals")).to_have_text("1 difference1 added")
    expect(view.locator(".jv-side-label")).to_have_text(["Beforebefore", "Afterafter"])
    expect(right.locator(".jv-box.jv-coloured")).to_contain_text(re.compile("tanh.*added"))
    expect(left.locator(".jv-box.jv-coloured")).to_have_count(0)

    right.locator('.jv-box[data-scope="2"]').click()

    expect(left.locator(".jv-box.jv-current")).to_have_attribute("data-scope", "1")
    notebook.wait_until("list(before.to_frame().scope[view.selection]) == ['1']")


@pytest.mark.also_firefox
def test_next_goes_through_the_changes(show_offline):
    def traced(activation, width):
        torch.manual_seed(0)
        layers = nn.Linear(4, 4), activation, nn.Linear(4, 4), nn.Linear(4, width)
        with torch.no_grad():
            return jv.trace(nn.Sequential(*layers), torch.ones(1, 4))

    before, after = traced(nn.ReLU(), 2), traced(nn.Tanh(), 3)
    view = show_offline(before, against=after, values=False)
    rows = view.locator(".jv-changes tr")
    expect(rows).to_have_count(len(before.diff(after)))
    expect(rows.first).to_have_class("jv-selected")

    view.get_by_role("button", name="Previous").click()

    expect(rows.last).to_have_class("jv-selected")
    expect(view.locator(".jv-caption")).to_contain_text(["1×2", "1×3"])


def test_both_sides_show_the_place_of_a_change_at_one_height(show_offline):
    def traced(inserted):
        model = Stack(30)
        if inserted:
            model.blocks[20].register_forward_hook(lambda _, __, result: result.tanh())
        with torch.no_grad():
            return jv.trace(model, torch.ones(5, 3))

    view = show_offline(traced(False), against=traced(True))
    view.get_by_role("button", name="Structure").click()

    expect(view.locator(".jv-box.jv-current")).to_be_in_viewport()
    twins = view.locator('.jv-box[data-scope="blocks.20.down"]')
    expect(twins.first).to_be_in_viewport()
    left, right = (twin.bounding_box() for twin in twins.all())
    assert (left["y"], left["width"]) == pytest.approx((right["y"], right["width"]), abs=2)


def test_opening_a_scope_opens_its_twin(show_offline):
    view = show_offline(traced_stack(), against=traced_stack(), values=False)
    expect(view.locator(".jv-totals")).to_have_text("Same structure")

    view.get_by_role("button", name="Open blocks.0–11").first.click()

    expect(view.locator('.jv-box[data-scope="blocks.3"]')).to_have_count(2)


def test_other_weights_are_never_no_differences(show_offline):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(1, 4)

    view = show_offline(jv.trace(first, x), against=jv.trace(second, x), values=False)
    expect(view.locator(".jv-totals")).to_have_text("Same structure")
    expect(view.locator(".jv-notice")).to_contain_text(re.compile("not compared.*known to differ"))

    same = [jv.trace(first, x, stats=True) for _ in range(2)]
    view = show_offline(same[0], against=same[1], values=False)
    expect(view.locator(".jv-totals")).to_contain_text("No differences")
    expect(view.locator(".jv-notice")).to_have_count(0)


def test_what_follows_from_a_cause_folds_under_it(show_offline):
    def traced(stride, slope):
        layers = [nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1, stride), nn.Tanh(), nn.Tanh()]
        layers += [nn.LeakyReLU(slope) for _ in range(3)]
        return jv.trace(nn.Sequential(*layers), torch.ones(1, 1, 8, 8), stats=True)

    view = show_offline(traced(1, 0.1), against=traced(2, 0.2), values=False)
    details = view.locator(".jv-what")
    expect(details).to_contain_text(["stride: 1 → 2", "negative_slope: 0.1 → 0.2", "values of"])
    expect(details).to_have_count(3)
    expect(view.locator(".jv-fold")).to_have_text(["2 consequences", "2 more like it"])

    view.get_by_role("button", name="2 consequences").click()
    view.get_by_role("button", name="Next").click()

    expect(details).to_have_count(5)
    expect(view.locator(".jv-folded.jv-selected")).to_contain_text("float32[1, 1, 4, 4]")


def test_a_failed_side_shows_its_error_and_notices(show_offline):
    def program(x):
        return x @ x

    good = jv.trace(program, torch.ones(2, 2), keep=["nothing"])
    with pytest.raises(RuntimeError):
        jv.trace(program, torch.ones(2, 3))
    view = show_offline(good, against=jv.last_trace(), values=False)

    expect(view.get_by_role("alert")).to_contain_text(re.compile("After: RuntimeError.*x @ x"))
    expect(view.locator(".jv-notice-list")).to_contain_text("Before: keep='nothing' matches no")
