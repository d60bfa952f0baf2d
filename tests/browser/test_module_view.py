import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import jitviz as jv

MODULE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        self.left, self.right = nn.Linear(8, 2), nn.Linear(8, 2)

    def embed(self, x):
        return self.body(x).softmax(-1)

    def forward(self, x):
        hidden = self.body(x)
        left = jv.fork(self.left, hidden)
        return self.right(hidden) + jv.wait(left)

x = torch.ones(3, 4)
module = jv.trace_module(Net(), {"forward": x, "embed": x})
module
"""


class Looping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.spare = torch.nn.Tanh(), torch.nn.ReLU()

    def forward(self, x):
        for _ in range(x.size(0)):
            x = self.cell(x)
        return x


@pytest.mark.also_firefox
def test_the_view_lists_the_hierarchy_and_opens_each_method(notebook):
    view = notebook.run(MODULE)
    expect(view.locator(".jv-module > nav")).to_contain_text("76 parameters")
    view.get_by_role("treeitem", name="right Linear").click()
    expect(view.get_by_role("tree", name="Hierarchy")).to_contain_text("weight[2, 8]")
    nodes = "[module.forward.graph.nodes[n] for n in jv.show(module).selection]"
    notebook.wait_until(f"{{node.scope.path for node in {nodes}}} == {{'right'}}")

    view.get_by_role("tab", name="embed(x)").click()
    expect(view.locator(".jv-method-graph:visible")).to_contain_text("softmax")
    expect(view.locator(".jv-unused")).to_have_count(2)


def test_a_submodule_that_runs_only_in_a_loop_is_not_dimmed(show_offline):
    view = show_offline(jv.load(torch.jit.script(Looping())))
    expect(view.locator(".jv-unused")).to_have_text([re.compile("spare")])


def test_a_plain_objects_names_stay_text_offline(show_offline):
    class Plain:
        def __init__(self):
            self.tables = {"<b>bold</b>": np.ones(3)}

        def forward(self, x):
            return x * self.tables["<b>bold</b>"]

    view = show_offline(jv.trace_module(Plain(), {"forward": np.ones(3)}))
    expect(view.get_by_role("tree", name="Hierarchy")).to_contain_text("tables['<b>bold</b>']")
    expect(view.locator(".jv-method-graph")).to_contain_text("multiply")


def test_a_narrow_view_gives_the_graph_its_whole_width(show_offline, page):
    page.set_viewport_size({"width": 500, "height": 700})
    view = show_offline(jv.trace_module(Looping(), {"forward": torch.ones(2)}))
    tree = view.get_by_role("tree", name="Hierarchy")
    expect(view.get_by_role("tab", name="forward")).to_be_visible()
    expect(tree).to_be_hidden()
    assert view.locator(".jv-viewport").bounding_box()["width"] > 450

    view.get_by_role("button", name="Hierarchy").click()
    expect(tree).to_contain_text("spare")
