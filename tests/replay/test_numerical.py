import pytest

import jitviz as jv
from tests.cases.numerical import NUMERICAL
from tests.compare import assert_same, check_against_eager, seed


@pytest.mark.parametrize("program", NUMERICAL)
def test_numerical_code_replays_exactly(program):
    check_against_eager(program, NUMERICAL[program])


@pytest.mark.parametrize("program", NUMERICAL)
def test_recalled_values_equal_kept_ones(program):
    traces = []
    for keep in ("*", ()):
        seed(0)
        traces.append(jv.trace(program, NUMERICAL[program](), keep=keep))
    for node in traces[0].graph:
        if not node.op.startswith(("numpy.empty", "numpy.setitem")):  # partly uninitialised
            assert_same(traces[1].value(node.id), traces[0].value(node.id))
