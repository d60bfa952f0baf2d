"""Colab's kernel is years older than JupyterLab's. `make test` installs its releases."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from jitviz.views.hosts.displays import WIDGET_MIME
from tests.views.front_end.test_widget import stored_in


def test_magics_and_views_work_in_colabs_releases_of_ipython_and_ipykernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.prefix) / "colab"))
    cells = [
        "import IPython, numpy as np, jitviz as jv\n%load_ext jitviz\nprint(IPython.__version__)",
        "jv.trace(lambda x: -x, np.ones(2))",
        "%%trace t\nimport asyncio\nawait asyncio.sleep(0)\nnp.tanh(np.ones(2)); # no result",
        "print(t.graph.nodes[-1].stack.user_site.text)",
        "%%watch\nfor _ in range(5):\n    -jv.lazy.array(1.0)\n    jv.mark_step()\n'result'",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))

    NotebookClient(notebook).execute()

    (version,), (trace,), (traced,), (line,), (watch, result) = (c.outputs for c in notebook.cells)
    assert version.text == "7.34.0\n"
    assert WIDGET_MIME in trace.data and "negative" in trace.data["image/svg+xml"]
    assert "tanh" in traced.data["image/svg+xml"]
    assert line.text.startswith("np.tanh(np.ones(2))")
    assert stored_in(watch.data)["hits"] == 4
    assert result.data["text/plain"] == "'result'"
