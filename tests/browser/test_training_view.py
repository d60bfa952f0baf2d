from playwright.sync_api import expect

SET_UP = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 16), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x).relu()).exp()

torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(scales):
    for scale in scales:
        optimizer.zero_grad()
        (-model(scale * torch.randn(32, 4))).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
"""
FAILING = "%%watch w --nonfinite raise\ntrain([1.0] * 40 + [2.0, 4.0, 8.0, 16.0, 1e4, 1.0])"


def test_a_stopped_watch_opens_at_the_op_and_shows_what_grew(notebook):
    notebook.run(SET_UP)
    view = notebook.run(FAILING, raises=True)
    expect(view.get_by_role("alert")).to_contain_text("Infinity starts in exp")
    expect(view.locator(".jv-marked")).to_contain_text(".exp()")
    expect(view.locator(".jv-trie-nonfinite")).to_have_count(1)

    view.get_by_role("button", name="Watch").click()
    expect(view.locator(".jv-trie-verdict")).to_contain_text("Stopped. Step 44")
    expect(view.locator(".jv-trie-grown")).to_contain_text("body")
    view.locator('.jv-trie-bar[data-step="7"]').click()
    norm = notebook.evaluate("float((w.gradient_norms().query('step == 7').norm ** 2).sum() ** .5)")
    expect(view.locator(".jv-trie-side")).to_contain_text(f"gradient norm {norm:.4g}")
    view.locator('.jv-trie-bar[data-step="44"]').click()
    expect(view.get_by_role("alert")).to_contain_text("Infinity starts in exp")

    view = notebook.run("import sys\njv.show(sys.last_value)")
    expect(view.locator(".jv-marked")).to_contain_text(".exp()")

    view = notebook.run("%%watch --nonfinite raise\noptimizer.zero_grad()\ntrain([1] * 5)")
    expect(view.locator(".jv-trie-verdict")).to_contain_text("Checked 5 updates")
    view.locator('.jv-trie-bar[data-step="4"]').click()
    expect(view.locator(".jv-trace")).to_contain_text("step 4")
