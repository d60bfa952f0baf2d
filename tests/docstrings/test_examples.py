"""Each public function and main method has an example in its docstring, and all examples run."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import jitviz as jv

ROOT = Path(__file__).parents[2]
MODULES = ["jitviz", *(f"jitviz.{name}" for name in ("lazy", "lite", "lowering", "rpc", "testing"))]
NEEDS = {"cluster": r"rpc\.connect", "front_end": r"jv\.show|to_svg|to_html"}


def public_callables():
    """What the public modules export, and the methods of which docs/api.md shows a call."""
    called = set(re.findall(r"[`.](\w+)\(", (ROOT / "docs" / "api.md").read_text()))
    found = {}
    for module in map(import_module, MODULES):
        for item in filter(callable, (getattr(module, name) for name in module.__all__)):
            if not inspect.isclass(item) or ">>>" in item.__doc__:
                found[f"{item.__module__}.{item.__qualname__}"] = item
            if not inspect.isclass(item):
                continue
            for name in called.difference(getattr(item, "__abstractmethods__", ())):
                method = getattr(item, name, None)
                if inspect.isroutine(method) and (home := getattr(method, "__module__", None)):
                    found[f"{home}.{method.__qualname__}"] = method
    return found


CALLABLES = sorted(public_callables().items())


def case(name, item):
    text = inspect.cleandoc(item.__doc__ or "")
    marks = [getattr(pytest.mark, need) for need, sign in NEEDS.items() if re.search(sign, text)]
    return pytest.param(name, text, id=name.removeprefix("jitviz."), marks=marks)


def run_examples(name, text):
    test = doctest.DocTestParser().get_doctest(text, {"np": np, "jv": jv}, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, out=report.append)
    skipped = sum(doctest.SKIP in example.options for example in test.examples)
    assert attempted and len(test.examples) > skipped, f"{name} has no example in its docstring"
    assert not failed, "".join(report)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "text"), [case(*pair) for pair in CALLABLES])
def test_has_an_example_that_runs(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name, text)


def test_functions_classes_and_methods_are_found():
    main = [jv.trace, jv.Module, jv.Trace.to_frame, jv.LoweredModule.compare, jv.ScriptCall.builtin]
    assert [item for item in main if item not in public_callables().values()] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Only prose.", "no example"), (">>> 1  # doctest: +SKIP", "no example"), (">>> 1\n2", "Got")],
)
def test_a_missing_or_wrong_example_fails(text, cause):
    with pytest.raises(AssertionError, match=cause):
        run_examples("function", text)
