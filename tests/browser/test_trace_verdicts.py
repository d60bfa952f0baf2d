"""The trace view's verdicts and counts are true, and a failure can be read where it opens."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from transformers import BertConfig, BertModel

import jitviz as jv
from tests.browser.test_trace_findings import box

WHOLLY = {"ratio": 0.99}


def test_the_verdict_is_the_same_in_each_pass(show_offline):
    model = nn.Linear(3, 2)

    def step(x):
        y = model(x)
        y.tolist()
        y.sum().backward()

    view = show_offline(jv.trace(step, torch.ones(4, 3)))
    for stage in ("Backward", "Forward", "Both passes"):
        view.get_by_label("Stage").select_option(stage)
        expect(view.locator(".jv-verdict.jv-warn")).to_contain_text("1 escape")
        expect(view.locator(".jv-status")).to_contain_text("8 parameters")


def test_a_cell_with_no_ops_is_not_green_and_says_why(notebook):
    view = notebook.run("%%trace\ntotal = sum(range(9))")
    expect(view.locator(".jv-verdict.jv-warn")).to_have_text("No ops recorded")
    expect(view.locator(".jv-notice.jv-warn").first).to_be_visible()


def test_every_notice_shows_and_leaves_the_graph_room(show_offline):
    trace = jv.trace(np.sin, np.ones(2), keep=[f"<b>{number}" for number in range(30)])
    view = show_offline(trace)
    expect(view.locator(".jv-notice")).to_have_text(trace.notices)
    expect(box(view, "sin")).to_be_in_viewport(**WHOLLY)


@pytest.mark.parametrize("form", ["live", "file", "file without weights"])
def test_an_optimisers_state_and_buffers_are_no_parameters(show_offline, tmp_path, form):
    norm = nn.BatchNorm1d(16, track_running_stats=form != "file without weights")
    model = nn.Sequential(nn.Linear(8, 16), norm, nn.Linear(16, 2))
    model[0].bias.requires_grad_(False)
    opt = torch.optim.Adam(model.parameters())

    def step(x):
        opt.zero_grad(set_to_none=False)
        model(x).sum().backward()
        opt.step()

    step(torch.randn(4, 8))
    trace = jv.trace(step, torch.randn(4, 8))
    if form != "live":
        trace.save(tmp_path / "step.jvt", weights=form == "file")
        trace = jv.load(tmp_path / "step.jvt")
    view = show_offline(trace)

    count = sum(weight.numel() for weight in model.parameters())
    expect(view.locator(".jv-status")).to_contain_text(f"{count} parameters")
    expect(view.get_by_role("treeitem").first.locator("> span").nth(2)).to_have_text(str(count))


def test_a_file_without_weights_does_not_claim_to_replay(show_offline, tmp_path):
    jv.trace(nn.Linear(3, 2), torch.ones(3)).save(tmp_path / "t.jvt", weights=False)
    trace = jv.load(tmp_path / "t.jvt")
    with pytest.raises(jv.JitvizError):
        trace(torch.ones(3))
    expect(show_offline(trace).locator(".jv-verdict.jv-warn")).to_have_text("For viewing only")


@pytest.mark.parametrize("fill", [-np.inf, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_magnitude_passes_over_a_mask(show_offline, fill, is_spoilt):
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)

    def attend(scores):
        weights = (scores.masked_fill(future, fill) / 2).softmax(-1)
        return torch.log(weights * 500 - 1 if is_spoilt else weights * 500 + 1)

    view = show_offline(jv.trace(attend, torch.full((4, 4), 3.0), stats=True))
    view.get_by_label("Colour by").select_option(label="Magnitude")

    expect(box(view, "masked_fill").locator(".jv-note")).to_have_text("3")
    expect(box(view, "div").locator(".jv-note")).to_have_text("1.5")
    expect(view.locator(".jv-box.jv-coloured .jv-name")).to_have_text(["log"] * is_spoilt)


def test_an_error_in_a_librarys_model_shows_the_users_line(page, show_offline):
    page.set_viewport_size({"width": 1000, "height": 520})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    bert = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))

    def encode(ids):
        return bert(ids + 50)

    with pytest.raises(IndexError):
        jv.trace(encode, torch.ones(1, 4, dtype=torch.long))
    view = show_offline(jv.last_trace())

    expect(view.get_by_role("alert")).to_contain_text(re.compile(r"ids \+ 50.*modeling_bert.py"))
    expect(view.locator(".jv-own-line")).to_have_text("return bert(ids + 50)")
    expect(view.locator(".jv-own-line")).to_be_in_viewport(**WHOLLY)
    expect(view.locator(".jv-marked")).to_contain_text("word_embeddings")
    expect(view.locator(".jv-marked")).to_be_in_viewport(**WHOLLY)


@pytest.mark.parametrize("is_diff", [False, True])
def test_a_long_error_opens_at_the_line_that_it_blames(show_offline, is_diff):
    def program(x):
        np.sin(x)
        frames = "  File 'model.py', line 7, in forward\n" * 200
        raise RuntimeError(f"bad index\n{frames}    table[ids]  <--- HERE\n{frames}")

    with pytest.raises(RuntimeError):
        jv.trace(program, np.ones(2))
    failed = jv.last_trace()
    view = show_offline(failed, **{"against": jv.trace(np.sin, np.ones(2))} if is_diff else {})

    banner = view.get_by_role("alert")
    expect(banner.get_by_text("RuntimeError: bad index")).to_be_in_viewport(**WHOLLY)
    expect(banner.locator(".jv-blamed", has_text="<--- HERE")).to_be_in_viewport(ratio=0.9)
    assert banner.bounding_box()["height"] < 140
