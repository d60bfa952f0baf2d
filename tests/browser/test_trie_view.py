import re

import numpy as np
import pytest
from playwright.sync_api import expect

import jitviz as jv
from jitviz.trie.cache import cache_from_rows

ENDLESS_LOOP = """%%watch w
import os, time
for size in w.each(iter(lambda: 4 if os.path.exists("stop") else 8, None)):
    y = np.tanh(jv.lazy.array(np.ones((size, 4)))).sum()
    if size == 4:
        break
    time.sleep(0.01)
"""


def number_in(locator):
    return int(re.sub(r"\D", "", locator.inner_text()))


def test_hit_counters_rise_while_the_cell_runs(notebook, lab):
    view = notebook.start(notebook.add(ENDLESS_LOOP))
    counter = view.locator(".jv-trie-hits").first
    expect(view.locator(".jv-live")).to_have_text("running")
    seen = [number_in(counter)]
    for _ in range(2):
        expect(counter).not_to_have_text(str(seen[-1]))
        seen.append(number_in(counter))
    assert seen == sorted(set(seen))
    (lab.files / "stop").touch()
    notebook.finish()
    (lab.files / "stop").unlink()

    expect(view.locator(".jv-live")).to_have_count(0)
    expect(view.locator("[data-counter=steps]")).to_contain_text(
        f"{notebook.evaluate('len(w.steps())'):,} steps"
    )
    view.locator(".jv-trie-fork").click()
    expect(view.locator(".jv-trie-keys mark")).to_have_text(["8", "4"])
    expect(view.locator(".jv-marked")).to_contain_text("np.tanh")
    notebook.wait_until("jv.show(w).selection == [0]")
    notebook.run("jv.show(w).selection = [2]")
    expect(view.locator(".jv-trie-ops .jv-selected")).to_contain_text("numpy.sum")

    with notebook.page.expect_download() as download:
        view.get_by_role("button", name="Export DOT").click()
    assert download.value.path().read_text().count('[label="numpy.tanh, ') == 2
    hits = notebook.evaluate("int(w.steps().hits.sum())")
    view.get_by_role("button", name="Clear").click()
    expect(view.locator("[data-counter=nodes]")).to_have_text("0 nodes")
    assert notebook.evaluate("len(w.cache)") == 0
    expect(view).to_contain_text("The trie was cleared")
    expect(view.locator("[data-counter=hits]")).to_contain_text(f"{hits:,} hit")
    assert f"{hits:,} hit" in notebook.evaluate("repr(w)")


def test_a_forks_other_branches_open_with_no_kernel_and_all_of_them_with_one(
    notebook, show_offline
):
    loop = (
        "with jv.watch() as w:\n    for size in w.each(range(1, 16)):\n"
        "        -jv.lazy.array(np.ones(size))\n"
    )
    view = notebook.run(loop + "w")
    for hidden in (12, 4):
        expect(view.locator(".jv-trie-run")).to_have_count(15 - hidden)
        view.get_by_role("button", name=f"{hidden} more", exact=True).dispatch_event("click")
    expect(view.locator(".jv-trie-run")).to_have_count(15)
    expect(view.locator(".jv-trie-keys mark")).to_have_text([str(size) for size in range(1, 16)])

    exec(loop.replace("16", "5"), names := {"jv": jv, "np": np})
    view = show_offline(names["w"])
    view.get_by_role("button", name="1 more", exact=True).click()
    expect(view.locator(".jv-trie-run")).to_have_count(4)
    expect(view.locator(".jv-trie-stub")).to_have_count(0)
    captions = view.locator(".jv-trie-caption").all_text_contents()
    assert sorted(captions) == [f"float64[{size}]" for size in range(1, 5)]


def test_a_threads_cache_follows_later_cells_and_lists_all_its_ops(notebook):
    view = notebook.run("jv.TrieCache.get()")
    expect(view.locator("[data-counter=nodes]")).to_have_text("0 nodes")
    notebook.run("x = jv.lazy.array(0)\nfor _ in range(250):\n    x = x + 1\njv.mark_step()")
    view.locator(".jv-trie-run").click()
    view.get_by_role("button", name="50 more ops", exact=True).click()
    expect(view.locator(".jv-trie-ops td.jv-mono")).to_have_count(250)


def test_a_narrow_view_cuts_no_counter(show_offline, page):
    with jv.watch() as w:
        for _ in w.each(range(1200)):
            -jv.lazy.array(1.0)
    page.set_viewport_size({"width": 360, "height": 600})
    view = show_offline(w)
    for counter in ("steps", "hits", "misses", "nodes"):
        expect(view.locator(f"[data-counter={counter}]")).to_be_in_viewport(ratio=1)


@pytest.mark.also_firefox
def test_choosing_a_step_lights_its_path(show_offline):
    x = jv.lazy.array([1.0])
    with jv.watch() as w:
        for op in w.each([np.sin, np.sin, np.cos, np.sin]):
            op(-x)
    view = show_offline(w)
    lit = view.locator(".jv-trie-run.jv-lit .jv-clip")
    expect(lit).to_have_text(["numpy.negative", "numpy.sin"])
    view.locator('.jv-trie-bar[data-step="2"]').click()
    expect(lit).to_have_text(["numpy.negative", "numpy.cos"])
    expect(view.locator(".jv-trie-note")).to_contain_text("step 2, control flow")
    view.page.keyboard.press("ArrowLeft")
    expect(lit).to_have_text(["numpy.negative", "numpy.sin"])
    view.page.keyboard.press("Escape")
    view.locator(".jv-trie-finding").click()
    expect(view.locator(".jv-trie-keys mark")).to_have_text(["numpy.sin", "numpy.cos"])


@pytest.mark.parametrize("parent", [lambda n: n, lambda n: 0, lambda n: n // 2])
def test_a_huge_trie_is_few_boxes_and_names_stay_text(show_offline, parent):
    name = '<img src=x onerror="alert(1)">'
    view = show_offline(cache_from_rows((n + 1, parent(n), name, n) for n in range(100_000)))
    expect(view.locator("[data-counter=nodes]")).to_have_text("100,000 nodes")
    expect(view.locator(".jv-trie-run").first).to_contain_text(name)
    assert view.locator(".jv-trie-run").count() < 100
    assert view.locator("img").count() == 0
