"""Finds the examples on a page of the manual, and runs them as a notebook's cells.

- Every `python` block is a cell, and a `text` block right after it is what the cell prints.
  That includes jitviz's warnings, and the error if it raises. There, `...` stands for any text.
- A block that starts with `# Sketch:` cannot run, and the rest of that line says why.
- A block that starts with a file's name, as in `# train.py`, is written to that file instead.
- An `sh` block runs if a `text` block follows it.

`python -m tests.manual.examples PAGE` runs them in the working folder, and prints a JSON list of
their outputs.
"""

import json
import os
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```\n)?",
    flags=re.DOTALL | re.MULTILINE,
)


@dataclass
class Example:
    language: str
    code: str
    shown: str


def examples_of(page):
    return [
        Example(block["language"], block["code"], block["shown"] or "")
        for block in BLOCK.finditer(page.read_text(encoding="utf-8"))
        if (block["language"] == "python" and not block["code"].startswith("# Sketch:"))
        or (block["language"] == "sh" and block["shown"])
    ]


def run_commands(code):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["sh", "-e", "-c", code],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=True,
    ).stdout


def run_cell(shell, code):
    from IPython.utils.capture import capture_output

    with capture_output() as captured:
        shell.run_cell(code, store_history=True)
    return captured.stdout


def print_error(*_, **__):
    """IPython also calls this for a view that cannot be shown, which fails no cell."""
    error = sys.exception()
    print(f"{type(error).__name__}: {error}")


def print_our_warning(message, category, *_):
    if category.__name__ == "JitvizWarning":
        print(f"JitvizWarning: {message}")


def run(examples):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.showtraceback = shell.showsyntaxerror = print_error
    # A cell's result is drawn, and is no part of what the cell prints.
    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = lambda *_: None
    warnings.showwarning = print_our_warning
    sys.path.insert(0, os.getcwd())  # as in a kernel
    for example in examples:
        if example.language == "sh":
            yield run_commands(example.code)
        elif file := re.match(r"# (\w+\.py)\n", example.code):
            Path(file[1]).write_text(example.code, encoding="utf-8")
            yield ""
        else:
            yield run_cell(shell, example.code)


if __name__ == "__main__":
    print(json.dumps(list(run(examples_of(Path(sys.argv[1]))))))
