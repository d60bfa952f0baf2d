import gc
import re
import weakref

import ipywidgets
import numpy as np
import pytest

import jitviz as jv
from jitviz.views.stored import STORED_MIME


def run(shell, cell, **options):
    return shell.run_cell(cell, store_history=True, **options)


def test_binds_the_trace_and_gives_a_plain_result(shell):
    run(shell, "x = np.arange(3.0)")
    result = run(shell, "%%trace t --stats\ny = np.sin(x)\ny * 2").result

    np.testing.assert_array_equal(result, np.sin(np.arange(3.0)) * 2, strict=True)
    assert type(result) is type(shell.user_ns["y"]) is np.ndarray
    assert shell.user_ns["t"] is jv.last_trace()
    assert shell.user_ns["t"].to_frame()["max"].notna().all()


def test_a_semicolon_silences_the_result(shell):
    assert run(shell, "%%trace\nnp.ones(2);").result is None


def test_lines_count_as_the_notebook_shows_them(shell):
    run(shell, "x = np.ones(2)")
    run(shell, "%%trace t\n\n\na = np.sin(x)\n%time pass\nb = np.cos(a)")

    sites = [node.site for node in shell.user_ns["t"].graph if node.kind == "op"]
    assert [(site.source.title, site.line, site.text) for site in sites] == [
        ("Cell In[3]", 4, "a = np.sin(x)"),
        ("Cell In[3]", 6, "b = np.cos(a)"),
    ]


def test_an_error_reaches_the_user_unchanged_and_without_the_magics_frames(shell, capsys):
    run(shell, "x = np.ones(2)\nerror = KeyError('mine')")
    outcome = run(shell, "%%trace t\ny = np.exp(x)\nraise error")

    assert outcome.error_in_exec is shell.user_ns["error"] is shell.user_ns["t"].error
    assert vars(outcome.error_in_exec) == {}
    traceback = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert "Cell In[3], line 3" in traceback
    assert "run_cell_magic" not in traceback
    assert "jitviz" not in traceback
    assert shell.custom_exceptions == ()
    assert "exp" in shell.outputs[-1]["image/svg+xml"]


def test_a_syntax_error_names_its_line(shell):
    error = run(shell, "%%trace\nx = 1\ny = = 2").error_in_exec
    assert (type(error), error.lineno) == (SyntaxError, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("--stat", "unrecognized"), ("3t", "variable's name"), ("--keep", "expected"), ("'", "quot")],
)
def test_a_bad_line_is_refused_before_the_cell_runs(shell, capsys, line, cause):
    run(shell, f"%%trace {line}\nran = True")
    assert cause in capsys.readouterr().err
    assert "ran" not in shell.user_ns


def test_keep_holds_values(shell):
    run(shell, "x = np.ones(2)\ndef f(x): return np.exp(x)")
    run(shell, "%%trace t --keep f\ny = f(x)")
    run(shell, "x[:] = 0")
    np.testing.assert_array_equal(shell.user_ns["t"].value(1), np.exp(np.ones(2)))


def test_the_output_ends_with_the_whole_graph(shell):
    run(shell, "x = np.ones(2)")
    run(shell, "%%trace\ny = np.tanh(x)")
    assert "tanh" in shell.outputs[-1]["image/svg+xml"]
    assert shell.outputs[-1][STORED_MIME]["kind"] == "trace"


def test_two_hundred_reruns_keep_one_view_and_one_trace(shell):
    run(shell, "x = np.ones(2)")
    traces, counts = [], set()
    for attempt in range(200):
        run(shell, f"%%trace\ny = x + {attempt}", cell_id="the same cell")
        traces.append(weakref.ref(jv.last_trace()))
        counts.add(len(ipywidgets.Widget.get_manager_state()["state"]))

    gc.collect()
    assert len(counts) == 1
    assert sum(trace() is not None for trace in traces) == 1


def test_a_view_stays_open_while_another_cell_shows_it(shell):
    run(shell, "%%trace t\nnp.ones(2);", cell_id="a")
    view = jv.show(shell.user_ns["t"])
    run(shell, "display(t)", cell_id="b")

    run(shell, "%%trace t\nnp.ones(3);", cell_id="a")
    assert view.comm is not None
    run(shell, "display(t)", cell_id="b")
    assert view.comm is None


def test_a_cell_may_await(shell):
    run(
        shell,
        "import asyncio\nx = np.arange(3.0)\n"
        "async def slowly(x):\n    await asyncio.sleep(0)\n    return np.sin(x)",
    )
    cell = "%%trace t\na, b = await asyncio.gather(slowly(x), slowly(-x))\nawait slowly(a * b)"
    outcome = run(shell, cell)

    x, trace = np.arange(3.0), shell.user_ns["t"]
    np.testing.assert_array_equal(outcome.result, np.sin(np.sin(x) * np.sin(-x)), strict=True)
    assert type(outcome.result) is type(shell.user_ns["a"]) is np.ndarray
    sines = trace.to_frame().query("op == 'numpy.sin'")
    assert list(zip(sines.scope, sines.line, strict=True)) == [("slowly", 5)] * 3
    np.testing.assert_array_equal(trace(x=x + 1)["b"], np.sin(-x - 1))
    assert run(shell, cell + ";").result is None


def test_an_error_after_an_await_reaches_the_user(shell, capsys):
    run(shell, "import asyncio\nx = np.ones(2)")
    outcome = run(shell, "%%trace t\ny = np.exp(x)\nawait asyncio.sleep(0)\n{}['mine']")

    assert outcome.error_in_exec is shell.user_ns["t"].error
    assert isinstance(outcome.error_in_exec, KeyError)
    assert "jitviz" not in capsys.readouterr().out
    assert type(shell.user_ns["y"]) is np.ndarray


LIBRARY_CELL = """\
y = np.tanh(x) * 2
table = pd.DataFrame(y, columns=list("abc"))
means = table.assign(label=labels).groupby("label").mean().to_numpy()
figure = Figure()
axes = figure.subplots()
axes.plot(y[:, 0], y[:, 1])
axes.scatter(x[:, 0], x[:, 1], c=labels)
axes.hist(y[:, 2])
axes.imshow(y)
canvas = FigureCanvasAgg(figure)
canvas.draw()
pixels = np.array(canvas.buffer_rgba())
scaled = StandardScaler().fit_transform(y)
chances = LogisticRegression().fit(scaled, labels).predict_proba(scaled)
score = np.log(chances).mean() + y.sum()"""


def test_pandas_matplotlib_and_scikit_learn_give_what_they_give_untraced(shell):
    run(
        shell,
        "import pandas as pd\n"
        "from matplotlib.backends.backend_agg import FigureCanvasAgg\n"
        "from matplotlib.figure import Figure\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "from sklearn.preprocessing import StandardScaler\n"
        "x = np.random.default_rng(0).normal(size=(40, 3))\nlabels = np.arange(40) % 2",
    )
    names = ["y", "means", "pixels", "scaled", "chances", "score"]
    run(shell, LIBRARY_CELL).raise_error()
    expected = [shell.user_ns.pop(name) for name in names]

    run(shell, f"%%trace t\n{LIBRARY_CELL}").raise_error()

    for name, value in zip(names, expected, strict=True):
        assert type(shell.user_ns[name]) is type(value)
        np.testing.assert_array_equal(shell.user_ns[name], value, strict=True)
    assert "escape" in set(shell.user_ns["t"].to_frame().kind)
    run(shell, "canvas.draw()").raise_error()
