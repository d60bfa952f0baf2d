"""A run that fails names the call that raised, wherever that was checked."""

import contextlib
import linecache
import traceback

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitviz as jv

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

linear, loss, lstm = nn.Linear(8, 3), nn.BCELoss(), nn.LSTM(5, 4)
attention = nn.MultiheadAttention(6, 2)
normed = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(5))
labels = torch.zeros(5, dtype=torch.long)


def failure_of(fn, *args):
    with pytest.raises(Exception) as raised:
        jv.trace(fn, args)
    trace = jv.last_trace()
    trace.graph.verify()
    node = trace.graph.nodes[-1]
    assert trace.error is raised.value
    assert node.error == f"{raised.type.__name__}: {raised.value}"
    lines = [
        entry.lineno for entry in traceback.extract_tb(raised.tb) if entry.filename == __file__
    ]
    assert node.user_site.line == lines[-1]
    return node


def shapes_of(node):
    return [value.type.shape for value in node.operands]


@pytest.mark.parametrize(
    ("fn", "op", "scope", "shapes"),
    [
        (lambda x: F.mse_loss(linear(x), x), "torch.nn.functional.mse_loss", "", [(4, 3), (4, 8)]),
        (lambda x: loss(x.sigmoid(), x[0]), "torch.nn.BCELoss", "loss", [(4, 8), (8,)]),
        (
            lambda x: F.cross_entropy(x, labels),
            "torch.nn.functional.cross_entropy",
            "",
            [(4, 8), (5,)],
        ),
        (lambda x: lstm(x), "torch.nn.LSTM", "lstm", [(4, 8)]),
        (lambda x: attention(x, x, x), "torch.nn.MultiheadAttention", "attention", [(4, 8)] * 3),
        (lambda x: normed(x), "torch.nn.BatchNorm1d", "normed.1", [(4, 4)]),
        (lambda x: torch.einsum("ab,bc", x, linear(x)), "torch.einsum", "", [(4, 8), (4, 3)]),
        (lambda x: linear(x).backward(), "torch.Tensor.backward", "", [(4, 3)]),
        (lambda x: linear(x, x), "torch.nn.Linear", "linear", [(4, 8)] * 2),
        (lambda x: einops.rearrange(x, "a b c -> a"), "python.rearrange", "", [(4, 8)]),
        # Compiled code leaves no frame, and its temporary operands are gone.
        (lambda x: linear(x)[9], "python.getitem", "", [(4, 3)]),
        (lambda x: x.sum() @ x.T, "python.matmul", "", [(), (8, 4)]),
        (lambda x: linear(x).flatten(5), "torch.Tensor.flatten", "", [(4, 3)]),
        (lambda x: torch.cat([x, -x[0]], axes=1), "torch.cat", "", [(4, 8), (8,)]),
        (
            lambda x: F.linear(x[0, 0], weight=linear.weight),
            "torch.nn.functional.linear",
            "",
            [(), (3, 8)],
        ),
    ],
)
def test_a_call_that_raises_before_the_dispatcher_is_the_last_node(fn, op, scope, shapes):
    node = failure_of(fn, torch.randn(4, 8))
    assert (node.op, node.scope.path, shapes_of(node)) == (op, scope, shapes)


def test_an_op_that_raised_is_not_recorded_twice():
    failure_of(lambda x: x @ x, torch.ones(2, 3))
    assert jv.last_trace().to_frame().error.notna().sum() == 1


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_the_users_own_check_is_a_node_in_its_scope(ones):
    def check(rows, count):
        assert len(rows) == count

    node = failure_of(lambda x: check(x[1:], 5), ones((3, 2)))
    assert (node.op, node.scope.path, shapes_of(node)) == ("python.raise", "check", [(2, 2)])


def test_the_line_and_scope_are_those_of_the_raise_and_not_of_the_clean_up():
    def step(x):
        try:
            with jv.scope("outer"), jv.scope("loss"):
                return F.mse_loss(x, x.T)
        except RuntimeError as error:
            x.sum()
            raise error
        finally:
            x.neg()

    node = failure_of(lambda x: step(x), torch.ones(2, 3))
    assert node.scope.path == "step.outer.loss"
    assert "F.mse_loss(x, x.T)" in node.user_site.text


def test_an_error_that_was_caught_is_not_the_failure():
    def fn(x):
        with contextlib.suppress(RuntimeError):
            x @ x
        return F.mse_loss(x, x.T)

    assert failure_of(fn, torch.ones(2, 3)).op == "torch.nn.functional.mse_loss"


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_a_blocks_own_raise_outranks_an_error_that_it_caught(kind):
    with pytest.raises(kind), jv.tracing() as trace:
        with contextlib.suppress(ValueError):
            np.ones(2) @ np.ones(3)
        raise kind
    row = trace.to_frame().iloc[-1]
    assert row.error.startswith(kind.__name__)
    assert linecache.getline(__file__, row.user_line).strip() == "raise kind"


def test_a_caught_check_leaves_a_run_that_replays():
    def fn(x):
        with contextlib.suppress(RuntimeError):
            lstm(x)
        return x + 1

    trace = jv.trace(fn, torch.ones(2, 3))
    assert torch.equal(trace(torch.zeros(2, 3)), torch.ones(2, 3))


def test_a_failed_block_keeps_its_operands_through_a_file(tmp_path):
    x = torch.ones(4, 8)
    with pytest.raises(RuntimeError), jv.tracing() as trace:
        prediction = linear(x)
        F.mse_loss(prediction, x)
    trace.save(tmp_path / "failed.jvt")

    loaded = jv.load(tmp_path / "failed.jvt")
    node = loaded.graph.nodes[-1]
    assert node.error and shapes_of(node) == [(4, 3), (4, 8)]
    assert node.user_site.text == "F.mse_loss(prediction, x)"
    assert torch.equal(trace.value(node.inputs[0]), prediction)
    with pytest.raises(jv.ReplayError, match="raised RuntimeError"):
        loaded()


def test_an_error_that_cannot_be_described_still_gets_through():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    def fn(x):
        raise Unprintable

    with pytest.raises(Unprintable):
        jv.trace(fn, np.ones(2))
    assert not jv.last_trace().running


def unrelated_last_op(x):
    kept = x.sum(0)
    x.t()
    return kept


def transposed(x):
    x.sum()
    result = x.t()
    return result  # noqa: RET504


def converts_only_at_first(x):
    for dtype, rule in ((torch.float64, "ij->i"), (torch.float32, "i->")):
        torch.einsum(rule, x.to(dtype))


def copies_only_at_first(x):
    for item, rule in ((x.t(), "ij->ij"), (x, "i->")):
        x.sum()
        torch.einsum(rule, item.contiguous())


def fails_in_a_loop(x):
    for item in (x.t(), x):
        torch.einsum("ij,jk", item.t(), x.t())


def rebinds_afterwards(x):
    try:
        with torch.no_grad():
            torch.softmax(x, "last")
    finally:
        x = x.sum()


def rebinds_only_if_it_works(x):
    with torch.no_grad():
        x = torch.softmax(x, "last")
    x = x.sum()


@pytest.mark.parametrize(
    ("fn", "op", "shapes"),
    [
        (lambda x: torch.einsum("ijk", unrelated_last_op(x)), "torch.einsum", [(4,)]),
        (lambda x: torch.einsum("ijk", transposed(x)), "torch.einsum", [(4, 3)]),
        (lambda x: torch.softmax(unrelated_last_op(x), "last"), "torch.softmax", []),
        (lambda x: torch.softmax(transposed(x), "last"), "torch.softmax", [(4, 3)]),
        (lambda x: torch.softmax(torch.ones(5), "last"), "torch.softmax", [(5,)]),
        (converts_only_at_first, "torch.einsum", [(3, 4)]),
        (copies_only_at_first, "torch.einsum", [(3, 4)]),
        (fails_in_a_loop, "torch.einsum", [(4, 3), (4, 3)]),
        (rebinds_afterwards, "torch.softmax", []),
        (rebinds_only_if_it_works, "torch.softmax", [(3, 4)]),
    ],
)
def test_an_operand_is_the_true_one_or_unknown(fn, op, shapes):
    node = failure_of(fn, torch.ones(3, 4))
    assert (node.op, shapes_of(node)) == (op, shapes)
    assert all(value.type.dtype == "float32" for value in node.operands)


def test_a_compiled_call_in_a_loop_does_not_take_an_earlier_turns_temporary():
    def loop(x):
        for item, dim in ((x.t(), 0), (x, "last")):
            torch.softmax(item.contiguous(), dim)

    node = failure_of(loop, torch.ones(3, 4))
    assert (node.op, node.args) == ("torch.softmax", (..., "last"))


def test_a_parameter_that_the_library_has_reassigned_is_not_the_argument():
    def attend(x):  # it gives unbatched inputs a batch, and then checks their width
        return F.multi_head_attention_forward(x, x, x, 6, 2, *[None] * 4, False, 0.0, None, None)

    def attend_by_name(x):
        return F.multi_head_attention_forward(
            x, x, x, 6, 2, None, None, None, None, False, 0.0, None, None
        )

    assert set(shapes_of(failure_of(attend, torch.ones(3, 4)))) <= {(3, 4)}
    assert set(shapes_of(failure_of(attend_by_name, torch.ones(3, 4)))) == {(3, 4)}


def test_a_default_device_does_not_take_the_failed_calls_name():
    with torch.device("cpu"), pytest.raises(IndexError):
        jv.trace(lambda x: x.flatten(5), torch.ones(2))
    assert jv.last_trace().graph.nodes[-1].op == "torch.Tensor.flatten"
