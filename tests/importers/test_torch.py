"""PyTorch's own files, made with its own tools and held to its own readers."""

import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.jit.mobile
from functorch.experimental.control_flow import map as map_rows
from torch import nn
from torch._higher_order_ops import scan, while_loop

import jitviz as jv
from tests.compare import assert_same
from tests.importers import models
from tests.importers.models import Net, Outer, Scripted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def line_of(text):
    lines = Path(models.__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if text in line)


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    batch = torch.export.Dim("batch", max=9)
    return torch.export.export(Net(), (torch.randn(2, 32),), dynamic_shapes=({0: batch},))


@pytest.mark.parametrize("source", ["file", "live"])
def test_an_exported_program_has_its_ops_scopes_lines_and_values(program, source, tmp_path):
    with open(tmp_path / "é p.PT2", "wb") as file:
        torch.export.save(program, file)
    trace = jv.load(tmp_path / "é p.PT2", trust=True) if source == "file" else jv.load(program)
    trace.graph.verify()
    frame = trace.to_frame()

    targets = [str(node.target) for node in program.graph.nodes if "aten" in str(node.target)]
    assert [op for op in frame.op if op.startswith("aten")] == targets
    linear = frame[frame.op == "aten.linear.default"]
    assert list(linear.scope) == ["blocks.0.linear", "blocks.1.linear", "head"]
    assert linear.line.iloc[0] == line_of("torch.relu(self.linear(x))")
    assert set(frame[frame.op == "parameter"].label) == set(program.state_dict)
    example = program.example_inputs[0][0]
    assert_same(trace.value(len(frame) - 1), program.module()(example).detach())

    trace.save(tmp_path / "t.jvt")
    for each in (trace, jv.load(tmp_path / "t.jvt")):
        x = torch.randn(5, 32)
        assert_same(each(x=x), program.module()(x).detach())
        with pytest.raises(jv.ReplayError, match=r"axis 0 of x has length 10.*at most 9"):
            each(torch.randn(10, 32))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.0)
        self.register_buffer("total", torch.zeros(4), persistent=False)

    def forward(self, batch, scale, *, bias):
        x = self.dropout(self.norm(batch["x"])) * scale + torch.tensor([1.0, 2, 3, 4])
        top = x[:1]
        x.relu_()
        with torch.no_grad():
            self.total += x.sum(0)
        bias.mul_(2)
        values, indices = x.max(1)
        return {"top": top + bias, "both": (values, indices), "total": self.total * 1, "n": 3}


@pytest.mark.parametrize("functional", [False, True])
def test_an_exported_program_keeps_its_structure_and_effects(functional):
    def call(function):
        torch.manual_seed(1)
        bias = torch.ones(4)
        with torch.no_grad():
            return [function({"x": torch.randn(3, 4)}, 2, bias=bias) for _ in range(2)], bias

    sample = ({"x": torch.ones(3, 4)}, 2), {"bias": torch.ones(4)}
    program = torch.export.export(Stateful(), *sample, strict=False)
    program = program.run_decompositions({}) if functional else program
    trace, eager = jv.load(program), Stateful()
    trace.graph.verify()
    actual = call(trace)
    torch.testing.assert_close(actual, call(eager))
    torch.testing.assert_close(program.state_dict["norm.running_var"], eager.norm.running_var)
    assert_same(trace.value(trace.graph.result.children["top"].node), actual[0][1]["top"])
    with pytest.raises(jv.ReplayError, match="scale was 2"):
        trace({"x": torch.ones(3, 4)}, 3, bias=torch.ones(4))


ELSEWHERE = """
import collections, dataclasses, torch
from torch.ao.quantization.fx import _decomposed
from torch.utils import _pytree

Pair = collections.namedtuple("Pair", "low high")
_pytree._register_namedtuple(Pair, serialized_type_name="theirs.Pair")

@dataclasses.dataclass
class Output:
    total: torch.Tensor
    ends: Pair

torch.export.register_dataclass(Output, serialized_type_name="theirs.Output")

@torch.library.custom_op("theirs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)
quantise = torch.ops.quantized_decomposed.quantize_per_tensor.default

for name, forward in [
    ("classes", lambda _, x: Output(x.sum(), Pair(x.min(), x.max()))),
    ("quantised", lambda _, x: quantise(x, 0.5, 0, 0, 255, torch.uint8)),
    ("op", lambda _, x: twice(x)),
]:
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    torch.export.save(torch.export.export(net, (torch.ones(3),)), f"{name}.pt2")
"""


@pytest.mark.slow
def test_a_program_from_code_that_is_not_here(tmp_path):
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)
    trace = jv.load(tmp_path / "classes.pt2", trust=True)
    result = trace(torch.arange(3.0))
    assert (result["total"], result["ends"].high) == (3, 2)
    assert "theirs.Output" in " ".join(trace.notices)
    assert "theirs.Output" not in torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    assert jv.load(tmp_path / "quantised.pt2", trust=True)(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(jv.FormatError, match=r"uses the op torch\.ops\.theirs\.twice"):
        jv.load(tmp_path / "op.pt2", trust=True)


def test_symbolic_arithmetic_replays():
    class Sizes(nn.Module):
        def forward(self, x):
            n = x.shape[0]
            return x.new_ones(torch.sym_max(n // 2, 3)) * (n / 2), x[x > 0].sum().item()

    auto = ({0: torch.export.Dim.DYNAMIC},)
    trace = jv.load(
        torch.export.export(Sizes(), (torch.ones(8),), dynamic_shapes=auto, strict=False)
    )
    for x in (torch.arange(-1.0, 3), torch.arange(12.0)):
        assert_same(trace(x), Sizes()(x))


def test_lengths_that_export_tied_together_must_agree():
    class Joined(nn.Module):
        def forward(self, x, y, z):
            return torch.cat([x, y, z]), y.shape[0]

    n, ones = torch.export.Dim("n", min=3), torch.ones
    shapes = ({0: n}, {0: 2 * n + 1}, {0: n})
    trace = jv.load(
        torch.export.export(Joined(), (ones(4), ones(9), ones(4)), None, dynamic_shapes=shapes)
    )
    assert_same(trace(ones(5), ones(11), ones(5)), (ones(21), 11))
    assert set(trace.to_frame().scope) == {""}
    for lengths, cause in [
        ((5, 9, 5), "of y.*for 11"),
        ((5, 11, 6), "of z"),
        ((2, 5, 2), "least 3"),
    ]:
        with pytest.raises(jv.ReplayError, match=cause):
            trace(*map(ones, lengths))


class Controlled(nn.Module):
    def __init__(self, flow):
        super().__init__()
        self.linear, self.flow = nn.Linear(4, 4), flow

    def forward(self, x):
        return self.flow(self.linear, x)


def in_bfloat16(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x)


def in_bfloat16_if_positive(layer, x):
    return torch.cond(x.sum() > 0, lambda x: in_bfloat16(layer, x).float(), torch.cos, (x,))


FLOWS = {
    "cond": lambda layer, x: torch.cond(x.sum() > 0, layer, torch.cos, (x,)),
    "while_loop": lambda _, x: while_loop(lambda y: y.abs().sum() < 99, lambda y: (y * 2,), (x,)),
    "map_impl": lambda layer, x: map_rows(lambda row, y: row * y.sum(), x, layer(x)),
    "scan": lambda _, x: scan(lambda total, row: (total + row, total * row), torch.ones(4), x),
}


def in_mixed_precision(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x).relu_()
        with torch.autocast("cpu", enabled=False):
            z = layer(y.float())
        return torch.einsum("ij,kj->ik", z, x).float() + 1


@pytest.mark.slow
@pytest.mark.parametrize("flow", [in_bfloat16, in_mixed_precision])
def test_an_autocast_block_has_its_casts_and_lowers(flow, tmp_path):
    x, model = torch.rand(3, 4), Controlled(flow)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    trace = jv.load(tmp_path / "m.pt2", trust=True)
    product = next(node for node in trace.graph if node.op == "aten.addmm.default")
    assert (product.scope.path, product.outputs[0].type.dtype) == ("linear", "bfloat16")
    assert product.user_site.file == __file__
    with torch.no_grad():
        assert_same(trace(-x), model(-x))
        torch.testing.assert_close(jv.lower(trace)(-x), model(-x), atol=0.03, rtol=0.03)


@pytest.mark.slow
def test_an_autocast_block_replays_at_other_lengths_and_inside_a_branch():
    x, model = torch.rand(3, 4), Controlled(in_mixed_precision)
    trace = jv.load(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]))
    branching = Controlled(in_bfloat16_if_positive)
    with torch.no_grad():
        assert_same(trace(x.repeat(2, 1)), model(x.repeat(2, 1)))
        assert_same(
            jv.load(torch.export.export(branching, (x,)))(x),
            in_bfloat16(branching.linear, x).float(),
        )


@pytest.mark.parametrize("name", FLOWS)
def test_control_flow_has_subgraphs_and_replays(name, tmp_path):
    x = torch.rand(3, 4) + 0.1
    program = torch.export.export(Controlled(FLOWS[name]), (x,))
    trace = jv.load(program)
    trace.save(tmp_path / "t.jvt")
    (node,) = (node for node in trace.graph if node.subgraphs)
    assert node.op == f"higher_order.{name}"
    assert node.site.file == __file__
    with torch.no_grad():
        for each in (trace, jv.load(tmp_path / "t.jvt")):
            for sample in (x, -9 * x):
                assert_same(each(sample), program.module()(sample))


def aten_ops(graph):
    """Of our graph, subgraphs included, by PyTorch's names."""
    found = Counter("::".join(node.op.split(".")[:2]) for node in graph if node.op[:5] == "aten.")
    return sum((aten_ops(inner) for node in graph for inner in node.subgraphs), found)


def ops_of(reference):
    return Counter(re.findall(r"= (aten::\w+)", str(reference.inlined_graph)))


def check_method(method, reference):
    method.graph.verify()
    assert aten_ops(method.graph) == ops_of(reference)


@pytest.mark.front_end
@pytest.mark.parametrize("source", ["file", "live"])
def test_a_script_module_has_its_methods(source, tmp_path):
    scripted = torch.jit.script(Scripted())
    scripted.save(tmp_path / "m.pt")
    module = jv.load(tmp_path / "m.pt", trust=True) if source == "file" else jv.load(scripted)
    x = torch.randn(2, 32)

    assert {name for name, _ in module.named_methods()} == {"forward", "embed"}
    assert module.forward.argument_names == ["x", "repeats"]
    assert_same(dict(module.named_parameters()).keys(), dict(scripted.named_parameters()).keys())
    assert_same((module(x, repeats=1), module.embed(x)), (scripted(x, 1), scripted.embed(x)))
    assert_same(module.forward.run_async([x]).result(), scripted(x))
    check_method(module.forward, scripted.forward)
    check_method(module.embed, scripted.embed)
    linear = next(node for node in module.embed.graph if node.op == "aten.linear.default")
    assert (linear.scope.path, linear.site.line) == ("block.linear", line_of("torch.relu("))
    assert linear.site.text == "return torch.relu(self.linear(x)) + x"
    frame = module.to_frame()
    assert list(frame[frame.method == "embed"].op) == [node.op for node in module.embed.graph]
    assert jv.show(module) is not None
    with pytest.raises(jv.JitvizError, match=r"jv\.trace"):
        jv.lower(module)


def test_a_scripted_loop_and_branch_have_their_first_lines():
    def halve(x, n: int):
        for _ in range(n):
            if x.sum() > 1:
                # A comment and an empty line are part of the branch.

                x = x / 2
        return x

    graph = jv.load(torch.jit.script(halve)).forward.graph
    loop = next(node for node in graph if node.op == "prim.Loop")
    branch = next(node for node in loop.subgraphs[0] if node.op == "prim.If")
    assert (loop.site.text, branch.site.text) == ("for _ in range(n):", "if x.sum() > 1:")


def test_a_script_function_is_a_module():
    function = torch.jit.trace(lambda x: x.sin() + 1, torch.ones(2))
    module = jv.load(function)
    check_method(module.forward, function)
    assert_same(module(torch.zeros(3)), torch.ones(3))


@pytest.mark.parametrize("how", ["export", "script", "trace"])
def test_the_source_is_shown_whole_unless_it_was_edited(how, tmp_path):
    source, path, x = tmp_path / "net.py", tmp_path / "net.pt2", torch.ones(2)
    text = "import torch\nclass Net(torch.nn.Module):\n def forward(self, x):\n  return x.sin()\n"
    source.write_text(text)
    net = runpy.run_path(str(source), run_name="net")["Net"]()
    if how == "export":
        torch.export.save(torch.export.export(net, (x,)), path)
    else:
        torch.jit.save(torch.jit.trace(net, x) if how == "trace" else torch.jit.script(net), path)

    def shown():
        loaded = jv.load(path, trust=True)
        graph = loaded.graph if how == "export" else loaded.forward.graph
        return "".join(graph.nodes[-1].site.source.lines)

    assert shown() == text
    source.write_text(text.replace("x.sin()", "x.cosh()"))
    os.utime(path, (0, 0))
    assert shown().strip() == ("" if how == "trace" else "return x.sin()")


def test_a_traced_modules_handles_have_lines(tmp_path):
    traced = torch.jit.trace(Net(), torch.ones(2, 32))
    traced._save_for_lite_interpreter(str(tmp_path / "m.ptl"), _save_mobile_debug_info=True)
    frame = jv.load(tmp_path / "m.ptl", trust=True).to_frame()
    lines = frame[frame.op.isin(["aten::relu", "aten::linear"]) & (frame.scope != "head")].line
    assert set(lines) == {line_of("torch.relu(self.linear(x))")}


@pytest.mark.front_end
@pytest.mark.parametrize("how", ["trace", "script", "freeze"])
def test_library_layers_are_converted(how, tmp_path):
    layers = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.BatchNorm1d(3), nn.ReLU()
    net, x = (
        nn.Sequential(*layers, nn.Upsample(scale_factor=2.0), nn.LSTM(16, 2)).eval(),
        torch.ones(2, 3, 8),
    )
    made = torch.jit.script(net) if how == "script" else torch.jit.trace(net, x, check_trace=False)
    (torch.jit.freeze(made) if how == "freeze" else made).save(tmp_path / "m.pt")
    module = jv.load(tmp_path / "m.pt", trust=True)
    module.forward.graph.verify()
    # PyTorch folds some ops away as it inlines.
    assert aten_ops(module.forward.graph) >= ops_of(torch.jit.load(tmp_path / "m.pt").forward)
    assert jv.show(module) is not None


def test_a_lowered_modules_handles_lead_where_pytorchs_own_error_does(tmp_path):
    torch.ops.load_library(Path(torch.__file__).parent / "lib" / "libbackend_with_compiler.so")
    spec = {"forward": {"": ""}}
    low = torch._C._jit_to_backend("backend_with_compiler_demo", torch.jit.script(Outer()), spec)
    path = tmp_path / "m.ptl"
    low._save_for_lite_interpreter(str(path), _save_mobile_debug_info=True)
    with pytest.raises(RuntimeError) as raised:
        torch.jit.mobile._load_for_lite_interpreter(str(path))(torch.ones(1), torch.ones(2))
    # The demo back end writes each handle into its compiled text.
    handle = int(re.search(rb"aten::add<debug_handle>(\d+)", path.read_bytes())[1])

    info = jv.load(path, trust=True)
    site, op, (call,) = info.get_debug_info_map()[handle]
    assert f"{call.instance_name}({call.module_type})::{call.function}.{op}" in str(raised.value)
    assert f'File "{site.file}", line {site.line}, in {site.function}' in str(raised.value)
    assert site.text == "return x + h"
    row = info.to_frame().set_index("handle").loc[handle]
    assert (row.op, row.scope, row.line) == ("aten::add", "inner", line_of("return x + h"))


@pytest.fixture(scope="module")
def archives(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    torch.export.save(program, folder / "m.pt2")
    torch.jit.script(Outer()).save(folder / "m.pt")
    torch.jit.script(Outer())._save_for_lite_interpreter(
        str(folder / "m.ptl"), _save_mobile_debug_info=True
    )
    return folder


@pytest.mark.parametrize("name", ["m.pt2", "m.pt", "m.ptl"])
def test_an_archive_needs_trust_and_must_be_whole(archives, name, tmp_path):
    with pytest.raises(jv.FormatError, match=r"pickles.*run any code.*trust=True"):
        jv.load(archives / name)
    data = (archives / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(jv.FormatError, match="truncated"):
        jv.load(tmp_path / name, trust=True)
    directory = data.index(b"PK\x01\x02")
    (tmp_path / name).write_bytes(data[:100] + bytes(directory - 100) + data[directory:])
    with pytest.raises(jv.FormatError, match="damaged"):
        jv.load(tmp_path / name, trust=True)
