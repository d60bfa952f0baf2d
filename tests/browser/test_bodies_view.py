"""Loops and branches, which open in place."""

from pathlib import Path

import numpy as np
from playwright.sync_api import expect

import jitviz as jv
from jitviz.views import stored
from jitviz.views.graph_table import GraphTable
from jitviz.views.trace.feed import GraphFeed
from tests.subgraphs import models

LOOP = f"""
{Path(models.__file__).read_text()}
t = jv.load(countdown(), sample=countdown_feed(2.5, 4))
ids = dict(zip(t.to_frame().op, t.to_frame().node))
view = jv.show(t)
view
"""


def test_a_nan_in_a_loop_is_shown_in_its_round(notebook):
    view = notebook.run(LOOP)
    expect(view.get_by_role("alert")).to_contain_text("NaN starts in Sqrt, in round 2 of onnx.Loop")
    expect(view.locator(".jv-frame", has_text="4 rounds")).to_be_visible()
    notebook.wait_until("view.selection == [ids['onnx.Sqrt']]")
    value = view.locator(".jv-value")
    expect(value.get_by_label("Round")).to_have_value("2")
    expect(value).to_contain_text("nan")
    value.get_by_label("Round").fill("1")
    expect(value).to_contain_text("0.7071")

    notebook.run("view.selection = [int(ids['onnx.Sub'])]")
    expect(view.locator(".jv-details header")).to_contain_text("onnx.Sub")
    expect(view.get_by_role("button", name="Zero this")).to_have_count(0)


def test_search_opens_the_branch_that_did_not_run(show_offline):
    trace = jv.load(models.merged(), sample=(np.float32([[4, 1]]), np.array(True)))
    relu = trace.to_frame().query("op == 'onnx.Relu'").node.item()
    view = show_offline(trace)
    view.get_by_role("searchbox").fill("relu")
    view.get_by_role("searchbox").press("Enter")
    expect(view.locator(f".jv-box.jv-idle.jv-current[data-node='{relu}']")).to_be_visible()
    expect(view.locator(".jv-details")).to_contain_text(f"node {relu}")
    expect(view.locator(".jv-details")).to_contain_text("not in this run")
    view.get_by_role("searchbox").fill("log")
    view.get_by_role("searchbox").press("Enter")
    expect(view.locator(f".jv-box[data-node='{relu}']")).to_have_css("opacity", "1")  # faded once


def test_a_frames_title_stays_in_sight(show_offline):
    view = show_offline(jv.load(models.countdown(), sample=models.countdown_feed(9, 4)))
    expect(view.get_by_role("treeitem").filter(has_text="4 rounds")).to_be_visible()
    frame, pane = view.locator(".jv-frame", has_text="4 rounds"), view.locator(".jv-graph")
    box, left = frame.bounding_box(), pane.bounding_box()["x"]
    x, y = box["x"] + box["width"] - 3, box["y"] + box["height"] / 2
    view.page.mouse.move(x, y)
    view.page.mouse.down()
    view.page.mouse.move(x - (box["x"] - left) - 40, y, steps=3)
    view.page.mouse.up()
    assert frame.bounding_box()["x"] < left - 20
    assert abs(frame.locator(".jv-head").bounding_box()["x"] - left) < 3


def test_bodies_that_were_stored_apart_still_open(page, tmp_path):
    graph = jv.load(models.countdown()).graph
    path = tmp_path / "view.html"
    path.write_text(stored.page(GraphFeed(graph, GraphTable(graph)), "view"), encoding="utf-8")
    page.goto(path.as_uri())
    page.locator(".jv-box", has_text="1 subgraph").click()
    page.get_by_role("button", name="body", exact=True).click()
    expect(page.locator(".jv-box", has_text="Sqrt")).to_be_visible()
