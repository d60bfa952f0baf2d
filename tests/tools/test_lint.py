"""Each rule of `tools/lint` fires where it should, and nowhere else."""

import pytest

from tools.lint import check

CORE = {
    "ir/__init__.py": "from jitviz.ir.node import Node",
    "ir/node.py": "class Node: ...",
    "dialects/torch/__init__.py": "DIALECT = object()\nVIEWS = ('aten.view', 'aten.t')",
    "dialects/torch/capture/mode.py": "class Mode:\n    _depth = 0",
    "traces/trace.py": (
        "_LIMIT = 3\nclass Trace:\n    def __init__(self): self._data = 1\n"
        "    def _replace(self): ...\n    def _repr_html_(self): ..."
    ),
}
IMPORTS = """
import copy, dataclasses, operator, sys
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING
from jitviz import ir
from jitviz.ir import Node
"""


@pytest.fixture
def rules_broken(tmp_path):
    def run(code, path="analysis/cost.py", **others):
        others = {f"{name.replace('__', '/')}.py": text for name, text in others.items()}
        for name, text in {**CORE, **others, path: IMPORTS + code}.items():
            file = tmp_path / "jitviz" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return [finding.rule for finding in check(tmp_path / "jitviz")]

    return run


@pytest.mark.parametrize(
    "code",
    [
        "value.type.library == 'torch'",
        "'numpy' != dialect.name",
        "library in ('numpy', 'torch')",
        "'onnx' in libraries",
        "node.op == 'aten.detach.default'",
        "node.op == f'numpy.{name}'",
        "node.op in ('python.bool', 'aten.item.default')",
        "match library:\n    case 'torch': pass",
        "node.op.startswith('aten.')",
        "node.op.startswith(('numpy.random.', 'torch.'))",
        "dialect is dialect_named('numpy')",
        "EMPTY = frozenset({'aten.empty'})\nnode.op in EMPTY",
        "ZEROED = {**dict.fromkeys(('numpy.empty',), 0)}\nnode.op in ZEROED",
        "from jitviz.dialects.torch import VIEWS\nnode.op in VIEWS",
        "from jitviz.dialects.torch import DIALECT\ndialect is DIALECT",
    ],
)
def test_comparing_a_librarys_name_is_found(rules_broken, code):
    assert rules_broken(code) == ["library"]


@pytest.mark.parametrize(
    "code",
    [
        "'torch' in sys.modules",
        "package in ('numpy', 'pprint', 'rich')",
        "value.type.library == other.type.library",
        "text == 'torch is missing'",
        "name.startswith('torchvision')",
        "node.op == 'python.bool'",
        "dialect_named('numpy').copy(array)",
    ],
)
def test_other_uses_of_a_librarys_name_pass(rules_broken, code):
    assert rules_broken(code) == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("dialects/torch/ops.py", []),
        ("dialects/toy/ops.py", []),
        ("importers/torch/fx.py", []),
        ("lowering/ort/aten/rules.py", []),
        ("dialects/base.py", ["library"]),
        ("lowering/ort/backend.py", ["library"]),
        ("transforms/writes.py", ["library"]),
    ],
)
def test_only_a_librarys_packages_compare_its_name(rules_broken, path, expected):
    assert rules_broken("node.op.startswith('aten.')", path) == expected


@pytest.mark.parametrize(
    "code",
    [
        "Node(0)",
        "ir.Node(0)",
        "from ..ir.node import Node as Step\nStep(0)",
        "object.__new__(Node)",
        "map(Node, rows)",
        "replace(node, op='x')",
        "copy.copy(graph.nodes[0])",
        "def f(old: Node | None): return dataclasses.replace(old, id=1)",
    ],
)
def test_only_the_builder_log_and_reader_make_nodes(rules_broken, code):
    assert rules_broken(code) == ["node"]
    assert rules_broken("", storage__unpacker=IMPORTS + code) == []


@pytest.mark.parametrize(
    "code",
    [
        "import onnx_ir\nonnx_ir.Node('', 'Identity')",
        "isinstance(item, Node)",
        "replace(config, threads=1)",
        "class Step: ...\ndef f(node: Step): return replace(node, id=1)",
    ],
)
def test_other_things_may_be_made(rules_broken, code):
    assert rules_broken(code) == []


@pytest.mark.parametrize(
    "code",
    [
        "trace._data",
        "trace._data = 2",
        "getattr(trace, '_data', None)",
        "vars(trace)['_data']",
        "operator.attrgetter('trace._data')",
        "from jitviz.traces.trace import _LIMIT",
        "from jitviz.traces import trace\ntrace._LIMIT",
        "from jitviz.traces.trace import Trace\nclass Own:\n    _data = 0\n"
        "def f(trace: Trace): return trace._data",
    ],
)
def test_private_members_stay_in_their_package(rules_broken, code):
    assert rules_broken(code) == ["private"]
    assert rules_broken("", traces__saving=IMPORTS + code, traces__files__old=IMPORTS + code) == []


@pytest.mark.parametrize(
    "code",
    [
        "class Mine(Trace):\n    def f(self): return self._data",
        "class Own:\n    _data = 0\nown._data",
        "import torch\ntorch._data",
        "import torch\ndef f(tensor: torch.Tensor): return tensor._data",
        "sys._getframe()",
        "row._replace(x=1)",
        "trace._repr_html_()",
    ],
)
def test_own_and_foreign_members_pass(rules_broken, code):
    assert rules_broken(code) == []


def test_a_dialects_private_file_may_use_names_that_we_have_too(rules_broken):
    path = "dialects/torch/private.py"
    assert rules_broken("op._data", path) == []
    known = "from jitviz.traces.trace import Trace\ndef f(trace: Trace): return trace._data"
    assert rules_broken(known, path) == ["private"]
    assert rules_broken("", path) == []
    assert rules_broken("op._data", "dialects/torch/ops.py") == ["private"]


def test_a_dialect_and_its_capture_are_one_package(rules_broken):
    assert rules_broken("mode._depth", "dialects/torch/ops.py") == []
    assert rules_broken("mode._depth", "dialects/numpy/ops.py") == ["private"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import jitviz.analysis.diff", ["circle"]),
        ("def f():\n    from jitviz.analysis import diff", ["circle"]),
        ("def f(): import_module('jitviz.analysis.diff')", ["circle"]),
        ("HOMES = {'a': 'jitviz.analysis.diff'}\ndef f(): import_module(HOMES[key])", ["circle"]),
        ("if TYPE_CHECKING:\n    import jitviz.analysis.diff", []),
    ],
)
def test_circles_are_found_however_they_are_closed(rules_broken, code, expected):
    assert rules_broken(code, analysis__diff="from .cost import flops") == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("dialects/torch/__init__.py", []),
        ("dialects/numpy/capture/calls.py", ["capture"]),
        ("capture/session.py", ["capture"]),
    ],
)
def test_only_its_dialect_imports_a_capture(rules_broken, path, expected):
    code = "def f(): import_module('jitviz.dialects.torch.capture.mode')"
    mode = "from jitviz.dialects.torch import DIALECT"
    assert rules_broken(code, path, dialects__torch__capture__mode=mode) == expected
