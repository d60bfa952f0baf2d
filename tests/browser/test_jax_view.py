"""A JAX cell's view, which starts again with its loops in place when the cell ends."""

from playwright.sync_api import expect

SET_UP = """
import jax, jax.numpy as jnp
def step(budget, cost):
    return budget - cost, jnp.log(budget - cost)
costs = jnp.ones(5)
"""


def test_a_cell_shows_the_round_in_which_a_nan_starts(notebook):
    notebook.run(SET_UP)
    view = notebook.run("%%trace --stats\nleft, logs = jax.lax.scan(step, 2.5, costs)")
    expect(view.get_by_role("alert")).to_contain_text("NaN starts in log")
    expect(view.get_by_role("alert")).to_contain_text("in round 2 of jax.scan")
    expect(view.locator(".jv-frame", has_text="5 rounds")).to_be_visible()
