"""Outputs follow their views in a host that has only Jupyter's protocol."""

import nbformat
from nbclient import NotebookClient

from tests.views.front_end.test_widget import stored_in

SHOWN = "cache = jv.TrieCache.get()\n"
LOOP = "for _ in range(5):\n    -jv.lazy.array(1.0)\n    jv.mark_step()"


def test_a_notebook_that_ran_with_no_browser_holds_each_views_last_state(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import jitviz as jv\nfrom IPython.display import clear_output",
        SHOWN + "cache",
        "display(cache)",
        "display(cache)\nclear_output()\nprint('in its place')",
        "handle = display(cache, display_id=True)\nhandle.update('replaced')",
        LOOP,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))

    NotebookClient(notebook).execute()

    result, display, cleared, owned = (cell.outputs[0] for cell in notebook.cells[1:5])
    for output in (result, display):
        assert stored_in(output.data)["hits"] == 4
        assert "4 hits" in output.data["image/svg+xml"] and "4 hits" in output.data["text/plain"]
    assert cleared.text == "in its place\n"
    assert owned.data == {"text/plain": "'replaced'"}
    assert not notebook.cells[-1].outputs
