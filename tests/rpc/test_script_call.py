import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jitviz as jv
from jitviz import container
from jitviz.rpc import ScriptCall, message
from tests.compare import assert_same

ADD = "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"
SAMPLE = Path(__file__).parent / "samples" / "call-v1.bin"
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)

SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
NUMERIC = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes()
NUMERIC |= hnp.floating_dtypes() | hnp.complex_number_dtypes()
TORCH_DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32, torch.float16]
TORCH_DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@st.composite
def numpy_arrays(draw):
    array = draw(hnp.arrays(NUMERIC, SHAPES))
    array = array[(..., *[slice(None, None, draw(st.sampled_from([1, 2, -1])))] * array.ndim)]
    return array.T if draw(st.booleans()) else array


@st.composite
def tensors(draw):
    data = draw(hnp.arrays(np.int64, SHAPES, elements=st.integers(0, 100)))
    tensor = torch.from_numpy(data).to(draw(st.sampled_from(TORCH_DTYPES)))
    tensor = tensor[(slice(None, None, draw(st.integers(1, 2))),) * tensor.ndim]
    tensor = tensor.permute(draw(st.permutations(range(tensor.ndim))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
ITEMS = st.recursive(
    LEAVES | numpy_arrays() | tensors(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)


def sample_call():
    table = np.arange(6, dtype=np.int16).reshape(2, 3).T
    weights = torch.tensor([1.5, -2.0], dtype=torch.bfloat16)
    return ScriptCall.function("Net.forward", [table, {"w": (weights, None)}, 0.5], True)


def test_members_of_a_builtin_call():
    call = ScriptCall.builtin("aten.add.Tensor", [1, 2])
    assert call.has_op() and not call.has_qualified_name()
    assert (call.op, call.qualified_name) == ("aten.add.Tensor", None)
    assert call.is_async_execution is False
    call.stack_ref().append(3)
    assert call.to_values() == (1, 2, 3, ADD, "torch.ops.aten.add")
    assert ScriptCall.from_message(call.to_message()).to_values() == call.to_values()
    assert ScriptCall.builtin("numpy.add", [1]).to_values() == (1, "numpy.add", "numpy.add")


def test_members_of_a_function_call():
    call = ScriptCall.from_values((1, True, "Net.forward"))
    assert call.has_qualified_name() and not call.has_op()
    assert (call.stack, call.is_async_execution, call.qualified_name) == ([1], True, "Net.forward")
    assert ScriptCall.function("numpy.add", []).to_values() == (False, "numpy.add")


def test_the_schema_alone_picks_the_overload():
    assert ScriptCall.from_values((ADD, "torch.ops.aten.anything")).op == "aten.add.Tensor"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (("Net.forward",), "at least two"),
        ((1, "Net.forward"), "boolean"),
        ((False, 3), "ends with a name"),
        ((False, "torch.ops.aten.add"), "schema is text"),
        ((ADD.replace(", ", ","), "torch.ops.aten.add"), "Cannot find matching operator"),
        (("aten::nothing() -> Tensor", "torch.ops.aten.add"), "Cannot find matching operator"),
        ((ADD.replace("aten", "prims"), "torch.ops.aten.add"), "Unexpected operator name"),
        ((ADD.replace("add", "a::b"), "torch.ops.aten.add"), "Unexpected operator name"),
        (("numpy.subtract", "numpy.add"), "Cannot find matching operator"),
        (("numpy.load", "numpy.load"), "unknown op"),
    ],
)
def test_wrong_values_are_refused_with_the_cause(values, cause):
    with pytest.raises(jv.FormatError, match=cause):
        ScriptCall.from_message(message.pack_call(values))


@pytest.mark.parametrize(
    "op",
    [
        *("os.system", "numpy.save", "numpy.load", "numpy.fromfile", "python.int", "aten::add"),
        *("aten.from_file.default", "aten.add.int", "aten.manual_seed.default", "aten.__class__"),
        *("aten.name.default", "aten.", "prims.add.default", "torch.load", "", np.add),
        "numpy.random.seed",
    ],
)
def test_anything_but_an_array_op_is_refused(op):
    with pytest.raises(jv.JitvizError, match=r"unknown op|Unexpected operator name"):
        ScriptCall.builtin(op, [])


def test_an_op_without_its_overload_lists_them():
    with pytest.raises(jv.JitvizError, match=r"aten\.add\.Tensor"):
        ScriptCall.builtin("aten.add", [])


@pytest.mark.parametrize("item", [object(), print, np.array([None])])
def test_what_would_need_a_pickle_is_refused(item):
    with pytest.raises(jv.FormatError, match="cannot store"):
        ScriptCall.function("Net.forward", [item]).to_message()


@pytest.mark.slow
@QUICK
@given(st.lists(ITEMS, max_size=3), st.booleans())
def test_messages_round_trip(stack, flag):
    call = ScriptCall.function("Net.forward", stack, flag)
    assert_same(ScriptCall.from_message(call.to_message()).to_values(), call.to_values())


def test_arrays_go_as_raw_bytes_and_without_their_surroundings():
    table = np.random.default_rng(0).normal(size=(1000, 1000))
    assert table[0].tobytes() in ScriptCall.builtin("numpy.sum", [table[0]]).to_message()
    for column in (table[:, 0], torch.from_numpy(table)[:, 0]):
        data = ScriptCall.builtin("numpy.sum", [column]).to_message()
        assert len(data) < 9000
        assert_same(ScriptCall.from_message(data).stack, [column])


def test_every_truncated_or_changed_message_is_refused():
    data = sample_call().to_message()
    for at in range(len(data)):
        with pytest.raises(jv.FormatError, match=r"truncated|empty"):
            ScriptCall.from_message(data[:at])
        with pytest.raises(jv.FormatError):
            ScriptCall.from_message(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
    for wrong in (data + b"\0", "text", None):
        with pytest.raises(jv.FormatError):
            ScriptCall.from_message(wrong)


@settings(QUICK, max_examples=600)
@given(st.sampled_from(["tables", "content"]), st.integers(0, 999), st.binary(max_size=2))
def test_damage_behind_valid_checksums_raises_only_format_errors(name, at, junk):
    parts = container.unpack(SAMPLE.read_bytes(), message._CALL).parts
    part, at = bytes(parts[name]), at % len(parts[name])
    damaged = parts | {name: part[:at] + junk + part[at + 1 :]}
    with suppress(jv.FormatError):
        assert isinstance(
            ScriptCall.from_message(container.pack(message._CALL, damaged)), ScriptCall
        )


def test_an_oversized_message_is_refused(monkeypatch):
    call = ScriptCall.builtin("numpy.sum", [np.zeros(1000)])
    data = call.to_message()
    monkeypatch.setattr(message, "_CALL", message._CALL._replace(max_bytes=4000))
    with pytest.raises(jv.FormatError, match="past the limit of 4,000"):
        call.to_message()
    with pytest.raises(jv.FormatError, match="past the limit of 4,000"):
        ScriptCall.from_message(data)


def test_a_message_of_version_1_still_opens():
    assert_same(ScriptCall.from_message(SAMPLE.read_bytes()).to_values(), sample_call().to_values())


def test_messages_need_neither_dask_nor_pytorch():
    program = (
        "import sys, jitviz as jv;"
        "jv.rpc.connect, jv.rpc.ScriptCall.builtin('numpy.add', [1, 2]).to_message();"
        "assert not {'dask', 'distributed', 'torch', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
