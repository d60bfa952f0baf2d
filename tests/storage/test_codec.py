"""Arrays and literals through a packer and back."""

import warnings
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jitviz as jv
from jitviz import container
from jitviz.storage import COMPRESSED, Packer, Unpacker

FORM = container.Format("test", 1, "test")


def pack(item):
    packer = Packer(strict=True)
    return container.pack(FORM, packer.parts(packer.literal(item)), COMPRESSED)


def through(item):
    unpacker = Unpacker(container.unpack(pack(item), FORM))
    return unpacker.literal(unpacker.content(Any))


@pytest.mark.parametrize(
    "item",
    [
        (None, True, 1, 1.0, -0.0, float("nan"), 2**80, -(2**64), 1j, "é\udc80", b"\0", ...),
        [(), [[1], (2,)], {"a": {1: 2}, (1, 2): None}, {1}, frozenset({2}), range(1, 9, 2)],
        [slice(None, 2**70, -1), float, int, np.float32, np.longlong, np.floating, np._NoValue],
        [np.dtype(">i2"), np.dtype("M8[ms]"), np.dtype([("a", "f4", (2,)), ("b", [("c", "U3")])])],
        [np.float16(1.5), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2020-01")],
        [torch.bfloat16, torch.device("cuda:1"), torch.channels_last, torch.sparse_coo],
        [torch.per_tensor_affine, torch.Size([2, 3])],
    ],
)
def test_literals_come_back(item):
    assert repr(through(item)) == repr(item)


@pytest.mark.parametrize("item", [print, object(), np.array([None]), np.dtype(object), [jv]])
def test_anything_else_is_refused(item):
    with pytest.raises(jv.FormatError, match="cannot store"):
        pack(item)


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(jv.FormatError, match="at most 100 deep"):
        pack(cycle)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_numpy_views_keep_their_data_strides_and_overlap(data):
    dtype = data.draw(arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.byte_string_dtypes())
    base = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0)))
    indices = data.draw(st.lists(arrays.basic_indices(base.shape), min_size=1, max_size=3))
    views = [view.T for index in indices if type(view := base[index]) is np.ndarray]
    for view, found in zip(views, copies := through(views), strict=True):
        assert (found.dtype, found.shape) == (view.dtype, view.shape)
        assert found.tobytes() == view.tobytes()
        assert found.strides == view.strides or not view.size
        assert np.shares_memory(found, copies[0]) == np.shares_memory(view, views[0])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
)
def test_tensors_keep_their_data_strides_and_overlap(dtype):
    base = torch.arange(24.0).reshape(2, 3, 4).to(dtype)
    views = [
        base[1, :, 1::2],
        base.permute(2, 0, 1),
        base[0, 0].expand(5, 4),
        base[:0],
        base[1, 1, 1],
    ]
    for group in ([view] for view in views), [views]:
        for tensors in group:
            for tensor, found in zip(tensors, through(tensors), strict=True):
                assert (found.dtype, found.stride()) == (tensor.dtype, tensor.stride())
                assert found.tolist() == tensor.tolist()
    copies = through(views)
    copies[1].zero_()
    assert not any(copies[0].flatten().tolist())


def test_identity_and_sharing_across_libraries_are_kept():
    array = np.arange(8, dtype=np.float32)
    weight = torch.nn.Parameter(torch.from_numpy(array)[2:])
    found_array, found, again, as_bytes = through(
        [array, weight, weight, weight.data.view(torch.uint8)[1:]]
    )
    assert found is again and type(found) is torch.nn.Parameter and found.requires_grad
    found_array[:] = 0
    assert not found.any() and not as_bytes.any()


def test_what_lies_between_a_views_elements_is_not_stored():
    table = np.array([[1.0, 1234.5678]] * 3)
    assert table[0, 1].tobytes() not in pack(table[:, 0])


def test_irregular_tensors_come_back():
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = [
            *(dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()),
            torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
            torch.quantize_per_channel(
                dense, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8
            ),
            *((dense * 1j).conj(), (dense * 1j).conj().imag, torch.empty(2, 3, device="meta")),
        ]
        assert repr(through(tensors)) == repr(tensors)
    assert through(np.ones(2, ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_numpy_generators_go_on_from_where_they_were(bits, kind):
    generator = kind(getattr(np.random, bits)(7))
    generator.normal(size=3)
    assert list(through(generator).normal(size=5)) == list(generator.normal(size=5))


def test_a_pytorch_generator_goes_on_from_where_it_was():
    generator = torch.Generator().manual_seed(3)
    assert torch.equal(
        torch.rand(3, generator=through(generator)), torch.rand(3, generator=generator)
    )


def test_subgraphs_are_stored_with_their_node():
    graph = jv.trace(lambda x: x + 1, np.ones(2)).graph
    graph.nodes[-1].subgraphs = (jv.trace(np.sin, np.ones(3)).graph,)
    assert "numpy.sin" in str(graph)
    packer = Packer()
    data = container.pack(FORM, packer.parts(packer.graph(graph)))
    unpacker = Unpacker(container.unpack(data, FORM))
    assert str(unpacker.graph(unpacker.content(int))) == str(graph)
