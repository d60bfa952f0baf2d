import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jitviz as jv
from jitviz.analysis.sequences import align_sequences
from jitviz.errors import JitvizWarning

X = np.random.default_rng(0).normal(size=(4, 4))


def layers(count=3):
    torch.manual_seed(0)
    return [layer for _ in range(count) for layer in (nn.Linear(4, 4), nn.ReLU())]


def traced(modules, **options):
    return jv.trace(nn.Sequential(*modules), torch.ones(2, 4), **options)


def rows(frame, *columns):
    return list(frame[list(columns)].itertuples(index=False, name=None))


def test_identical_runs_have_no_differences():
    frame = traced(layers(), stats=True).diff(traced(layers(), stats=True))
    assert frame.empty
    assert list(frame)[:7] == ["change", "node", "other_node", "op", "scope", "file", "line"]


@pytest.mark.parametrize("options", [{}, {"stats": True}, {"backward": True}])
@pytest.mark.parametrize("at", [0, 2, 3, 6])
@pytest.mark.parametrize("make", [nn.Tanh, lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4)])
def test_an_inserted_layer_is_one_change(make, at, options):
    before = layers()
    after = [*before[:at], make(), *before[at:]]
    old, new = traced(before, **options), traced(after, **options)

    assert rows(old.diff(new), "change", "scope") == [("added", str(at))]
    assert rows(new.diff(old), "change", "scope") == [("removed", str(at))]


def test_an_inserted_layer_is_found_in_a_model_with_other_weights():
    after = [nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.ReLU(), *layers(1)]
    frame = traced(layers()).diff(traced(after))
    assert rows(frame, "change", "op", "scope") == [("added", "aten.tanh.default", "3")]


def test_a_constant_that_no_op_reads_is_no_change():
    def constant_result(table):
        return jv.trace(lambda x: (x + 1, table), np.ones(2))

    assert constant_result(np.ones(2)).diff(constant_result(np.ones(2))).empty
    changes = constant_result(np.ones(2)).diff(constant_result(np.zeros(2)))
    assert changes[["change", "detail"]].to_numpy().tolist() == [["changed", "contents"]]


def test_a_replaced_layer_is_changed():
    after = layers()
    after[3] = nn.GELU()
    assert rows(traced(layers()).diff(traced(after)), "change", "scope") == [("changed", "3")]


def test_an_inserted_block_is_one_change_with_its_own_scope():
    before = layers()
    after = [*before[:2], nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4)), *before[2:]]
    assert rows(traced(before).diff(traced(after)), "change", "scope") == [("added", "2")]


def test_a_wider_layer_changes_the_ops_that_feel_it():
    old, new = (traced([nn.Linear(4, n), nn.ReLU(), nn.Linear(n, 2)]) for n in (8, 9))
    frame = old.diff(new)
    assert rows(frame, "scope", "detail") == [
        ("0", "type of 0.weight: float32[8, 4] → float32[9, 4]"),
        ("1", "type: float32[2, 8] → float32[2, 9]"),
        ("2", "type of 2.weight: float32[2, 8] → float32[2, 9]"),
    ]
    assert frame.follows.fillna(-1).tolist() == [-1, 0, 0]


def convolutions(stride=1, kernel=3, padding=1, activation=nn.ReLU, eps=1e-5, batch=1):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.Conv2d(4, 4, kernel, stride, padding),
        activation(),
        nn.GroupNorm(2, 4, eps),
        nn.Flatten(),
    )
    return jv.trace(model, torch.ones(batch, 3, 8, 8), stats=True)


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"stride": 2}, ["stride: 1 → 2"]),
        ({"stride": (1, 2)}, ["stride: [1, 1] → [1, 2]"]),
        ({"stride": 2, "activation": nn.Tanh}, ["stride: 1 → 2", "layer: ReLU → Tanh"]),
        ({"stride": 2, "eps": 0.1}, ["stride: 1 → 2", "eps: 1e-05 → 0.1"]),
        ({"batch": 2}, ["type of input: float32[1, 3, 8, 8] → float32[2, 3, 8, 8]"]),
        (
            {"kernel": 5, "padding": 2},
            ["padding: 1 → 2; type of 1.weight: float32[4, 4, 3, 3] → float32[4, 4, 5, 5]"],
        ),
    ],
)
def test_causes_are_named_and_come_before_new_random_weights(options, causes):
    frame = convolutions().diff(convolutions(**options))
    *structure, values = frame.detail[frame.follows.isna()]
    assert structure == causes
    assert values.startswith("values of 0.weight") and values == frame.detail.iloc[-1]
    assert set(frame.follows.dropna()) <= {0}


def test_a_keyword_for_a_position_is_no_change():
    assert jv.trace(lambda x: np.sum(x, 0), X).diff(jv.trace(lambda x: np.sum(x, axis=0), X)).empty


def network(x, weights):
    for weight in weights:
        x = np.tanh(x @ weight + 1)
    return x.sum()


@pytest.mark.parametrize("count", [3, 400])
def test_a_numpy_layer_is_one_change_with_its_weight(count):
    weights = [X + shift for shift in range(count)]
    new = jv.trace(network, (X, [*weights[:2], -X, *weights[2:]]))

    (change,) = jv.trace(network, (X, weights)).diff(new).itertuples()

    assert (change.change, change.op) == ("added", "numpy.matmul")
    assert [new.graph.nodes[at].label for at in change.other_nodes] == ["weights[2]", *[None] * 3]


@pytest.mark.parametrize(
    ("after", "detail"),
    [
        (lambda a, b: (b - a).sum(0) * 2, "reads other values"),
        (lambda a, b: (a - b).sum(1) * 2, "axis: 0 → 1"),
        (lambda a, b: (a - b).sum(0) * 2.0, "x2: 2 → 2.0"),
        (lambda a, b: (a + b).sum(0) * 2, "op: numpy.subtract → numpy.add"),
    ],
)
def test_what_changed_is_said(after, detail):
    old = jv.trace(lambda a, b: (a - b).sum(0) * 2, (X, X + 1))
    assert rows(old.diff(jv.trace(after, (X, X + 1))), "change", "detail") == [("changed", detail)]


def test_other_shapes_are_changed():
    frame = jv.trace(np.tanh, X).diff(jv.trace(np.tanh, X[:2]))
    assert rows(frame, "change", "op") == [("changed", "input"), ("changed", "numpy.tanh")]


def test_statistics_find_the_first_value_that_differs():
    before = layers()
    after = copy.deepcopy(before)
    after[2].weight.data[1, 1] += 1e-3

    with pytest.warns(JitvizWarning, match="neither trace has statistics.* 2.weight is known"):
        assert traced(before).diff(traced(after)).empty
    frame = traced(before, stats=True).diff(traced(after, stats=True))
    assert rows(frame, "change", "scope") == [("changed", "2")]
    assert frame.detail[0].startswith("values of 2.weight")
    assert frame.attrs["not_compared"] is None


@pytest.mark.filterwarnings("error")
def test_equal_data_needs_no_warning_but_the_frame_tells_what_was_not_compared():
    frame = traced(layers(), stats=True).diff(traced(layers()))
    assert frame.empty and "the second trace has no statistics" in frame.attrs["not_compared"]


def test_only_a_trace_can_be_compared():
    with pytest.raises(jv.JitvizError, match="not a str"):
        jv.trace(np.tanh, X).diff("other.jvt")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.sets(st.integers(0, 1999), max_size=8), st.integers(2, 50))
def test_long_sequences_keep_nearly_all_that_they_share(seed, dropped, alphabet):
    longer = np.random.default_rng(seed).integers(alphabet, size=2000).tolist()
    shorter = [key for at, key in enumerate(longer) if at not in dropped]

    pairs = align_sequences([(shorter, longer)], lambda at, to: shorter[at] == longer[to])

    assert all(shorter[at] == longer[to] for at, to in pairs)
    assert (np.diff(pairs, axis=0) > 0).all()
    assert len(pairs) == len(shorter)
