"""Each page's examples run in order, and print what the page shows."""

import doctest
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.examples import examples_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def outputs_of(page, folder):
    """Runs the page in a process of its own, so that it can rely on no other page."""
    paths = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    done = subprocess.run(
        [sys.executable, "-m", "tests.manual.examples", page],
        cwd=folder,
        env=os.environ | paths | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def differences(page, folder):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return [
        f"{example.code}\nThe page shows:\n{example.shown}\nIt printed:\n{printed}"
        for example, printed in zip(examples_of(page), outputs_of(page, folder), strict=True)
        if not doctest.OutputChecker().check_output(example.shown, printed, flags)
    ]


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples_of(page)])
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    found = differences(page, tmp_path)
    assert not found, "\n\n".join(found)


def test_a_wrong_example_is_noticed(tmp_path):
    blocks = [
        ("python", "x = 2\nprint(x, 'apples')"),
        ("text", "2 ..."),
        ("python", "# Sketch: left out\nundefined"),
        ("python", "print(x + 1)"),
        ("text", "4"),
        ("python", "print('not shown')"),
        ("python", "x / 0"),
    ]
    page = tmp_path / "page.md"
    page.write_text("\n".join(f"```{language}\n{code}\n```\n" for language, code in blocks))

    printed = [text.partition("It printed:\n")[2] for text in differences(page, tmp_path)]

    assert printed == ["3\n", "not shown\n", "ZeroDivisionError: division by zero\n"]
