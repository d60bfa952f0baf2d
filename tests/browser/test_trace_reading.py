"""Search, and the table of a node's value."""

import torch
from playwright.sync_api import expect
from transformers import GPT2Config, GPT2Model

import jitviz as jv


def test_search_finds_what_the_frame_holds(show_offline):
    model = GPT2Model(GPT2Config(n_embd=8, n_layer=12, n_head=2, n_positions=8, use_cache=False))
    with torch.no_grad():
        trace = jv.trace(model.eval(), torch.ones(1, 7, dtype=torch.long))
    frame, view = trace.to_frame(), show_offline(trace)
    is_product = frame.op == "aten.addmm.default"
    in_block = frame.scope.str.match(r"h\.1($|\.)")
    cases = {
        "source:c_proj( op:addmm": is_product & frame.scope.str.endswith("c_proj"),
        'op:addmm source:"= self.c_fc(hidden"': is_product & frame.scope.str.endswith("c_fc"),
        "scope:h.1": in_block,
        "h.1 op:addmm 7x32": in_block & is_product & frame.scope.str.endswith("c_fc"),
        "op: addmm (7, 24)": is_product & frame.scope.str.endswith("c_attn"),
        "op:softmax": frame.op.str.contains("scaled_dot_product"),
    }
    for query, wanted in cases.items():
        view.get_by_role("searchbox").fill(query)
        assert wanted.any()
        expect(view.locator(".jv-search-count")).to_have_text(str(wanted.sum()))

    view.get_by_role("searchbox").fill("softmax")
    expect(view.get_by_role("listbox").get_by_role("option").first).to_contain_text("attention")


def test_the_value_table_pages_through_any_slice(notebook):
    view = notebook.run(
        "x = np.arange(3 * 20 * 10.0).reshape(3, 20, 10)\n"
        "view = jv.show(jv.trace(lambda x: 1 + x / 1e6, x))\nview.selection = [2]\nview"
    )
    corner = view.locator(".jv-numbers td").first

    def shows(*index):
        expect(corner).to_have_text(f"{1 + (index[0] * 200 + index[1] * 10 + index[2]) / 1e6:.7g}")

    view.get_by_role("button", name="Table").click()
    shows(0, 0, 0)
    view.get_by_label("Next columns").click()
    shows(0, 0, 4)
    view.get_by_label("Next rows").click()
    shows(0, 8, 4)
    view.get_by_label("Axis 0").fill("2")
    shows(2, 8, 4)
    expect(view.get_by_label("Axis 0")).to_be_focused()
    view.get_by_label("First row").fill("1")
    shows(2, 1, 4)
    notebook.page.keyboard.type("2")
    shows(2, 12, 4)

    view.get_by_label("Across").select_option(index=0)
    view.get_by_label("Axis 2").fill("7")
    first_row = view.locator(".jv-numbers tr").nth(1).locator("td")
    expect(first_row).to_have_text(["1.00001", "1.00021", "1.00041"])  # x[:, 0, 7]
