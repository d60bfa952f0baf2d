import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import jitviz as jv
from jitviz.views import feed_of, stored

STEP = """
import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(100, 100), nn.Tanh()) for _ in range(6)))
optimiser = torch.optim.AdamW(model.parameters())

def step(x):
    noise = torch.randn(4, *x.shape)
    loss = model(x + noise.mean(0)).square().mean()
    loss.backward()
    optimiser.step()

t = jv.trace(step, torch.ones(500, 100))
memory = t.memory()
memory
"""


def click_at(view, share):
    plot = view.get_by_role("slider", name="Moment")
    plot.click(position={"x": plot.bounding_box()["width"] * share, "y": 40})
    return int(plot.get_attribute("aria-valuenow"))


def test_a_moments_buffers_lead_to_the_graph_and_the_source(notebook):
    view = notebook.run(STEP)
    plot = view.get_by_role("slider", name="Moment")
    expect(plot).to_have_attribute("aria-valuenow", str(notebook.evaluate("memory.peak_node")))
    expect(view.locator(".jv-memory-legend")).to_contain_text("saved for backward")
    expect(view.locator(".jv-advice").first).to_contain_text("800 kB from Cell In[2]:8")

    row = view.locator(".jv-alive-line", has_text="randn")
    row.get_by_role("button", name="Cell In[2]:8").click()
    expect(view.locator(".jv-memory-source .jv-marked")).to_contain_text("noise = torch.randn")
    row.get_by_role("button", name="randn").click()
    expect(view.get_by_role("navigation", name="Breadcrumbs")).to_contain_text("randn")
    selected = "[t.graph.nodes[node].op for node in jv.show(memory).selection]"
    notebook.wait_until(f"{selected} == ['aten.randn.default']")

    assert click_at(view, 0.95) > notebook.evaluate("memory.peak_node")
    expect(view.locator(".jv-memory-moment")).not_to_contain_text("peak")
    view.get_by_role("button", name="Go to peak").click()
    expect(view.locator(".jv-memory-moment")).to_contain_text("at the peak")


@pytest.mark.also_firefox
def test_each_moment_lists_what_the_frame_has_alive(show_offline):
    def program(x):
        with jv.scope("<img src=x onerror=alert(1)>"):
            wide = np.tile(x, 3)
        total = wide.sum()
        del wide
        return np.tile(x, 2) * total

    view = show_offline(jv.trace(program, np.ones(125)).memory())
    expect(view.locator(".jv-alive-scope").last).to_be_visible()
    plot = view.get_by_role("slider", name="Moment")
    plot.press("Home")
    for kilobytes in (1, 4, 4, 3, 5):
        expect(view.locator(".jv-memory-moment")).to_contain_text(f"{kilobytes} kB alive")
        plot.press("ArrowRight")
    assert click_at(view, 0.3) == 1
    expect(view.locator(".jv-alive-scope").first).to_contain_text("<img src=x")
    expect(view.locator("img")).to_have_count(0)


def test_devices_are_chosen_and_a_failure_is_shown(show_offline):
    def program():
        held = torch.ones(250), torch.ones(750, device="meta")
        return held, torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate"):
        jv.trace(program)
    view = show_offline(jv.last_trace().memory())
    expect(view.get_by_role("alert")).to_contain_text("asked for 1.15 EB")
    expect(view.locator(".jv-memory-peak")).to_have_text("Peak 3 kB")
    view.get_by_label("Device").select_option("cpu")
    expect(view.locator(".jv-memory-peak")).to_have_text("Peak 1 kB")


def test_a_saved_notebook_keeps_the_peak_of_a_long_run(page, tmp_path):
    def program(x):
        for step in range(20_000):
            x = np.tanh(x + 1)
            if step == 12_345:
                np.tile(x, 1000)
        return x

    memory = jv.trace(program, np.ones(125)).memory()
    output = stored.static_output(feed_of(memory))
    assert "Peak 1 MB" in output["image/svg+xml"]
    path = tmp_path / "saved.html"
    path.write_text(stored.page_of(output[stored.STORED_MIME], "saved"), encoding="utf-8")
    page.goto(path.as_uri())
    expect(page.locator(".jv-memory-moment")).to_contain_text(f"node {memory.peak_node:,}")
    page.locator(".jv-alive-line").first.get_by_role("button", name="tile").click()
    expect(page.locator(".jv-marked")).to_contain_text("np.tile(x, 1000)")
    expect(page.get_by_role("tab", name="Graph")).to_be_hidden()
