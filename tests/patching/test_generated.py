"""Random programs with views and writes, held to the same programs with the change written in."""

import random

import numpy as np
import pytest
import torch

import jitviz as jv
from tests.compare import assert_same
from tests.replay.test_generated import STATEMENTS

MAKING = [text for text in STATEMENTS if text.rfind("{a} = ") == text.rfind("{a}") == 0]
MAKING.remove("{a} = {b}")
WRITING = ["{a}[{i}] = 2", "{a} *= 0.5", "row = {a}[{i}]; row += 1", "{a}.sum()"]


def program(number, xp):
    """The scope `inner` makes `w`, which `change` then gets as a forward hook would."""
    rng = random.Random(number)

    def filled(text, names="xyz", **fixed):
        chosen = dict(zip("abc", rng.choices(names, k=3), strict=True))
        return text.format(**chosen | fixed, i=rng.randrange(3), j=rng.randrange(3))

    inner = [rng.choice(MAKING), *rng.sample(WRITING, rng.randrange(3))]
    lines = [
        *(filled(text) for text in rng.choices(STATEMENTS, k=2)),
        f"with jv.scope('inner'): {'; '.join(filled(text, a='w') for text in inner)}",
        "w = change(w); kept = w",
        *(filled(text, "xyzw") for text in rng.choices(STATEMENTS, k=4)),
        "return x * 1, y * 1, z * 1, w * 1, kept * 1",
    ]
    namespace = {"xp": xp, "jv": jv}
    exec("def run(x, y, z, change):\n    " + "\n    ".join(lines), namespace)
    return namespace["run"]


def inputs(xp, number=0):
    return [xp.asarray(item) for item in np.random.default_rng(number).normal(size=(3, 3, 3))]


def same(value):
    return value


@pytest.mark.slow
@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("keep", [(), "*"])
def test_patches_of_paths_and_of_nodes(xp, keep):
    for number in range(40):
        run, sample = program(number, xp), inputs(xp)
        trace = jv.trace(run, (*sample, same), keep=keep)
        after = [item * 1 for item in sample]
        patched = trace.patched({"inner": xp.cos})
        expected = run(*inputs(xp), xp.cos)
        assert_same(patched.result, expected)
        assert_same(tuple(patched.value(value.node) for value in trace.graph.returned), expected)
        assert_same(patched(*inputs(xp, 1), same), run(*inputs(xp, 1), xp.cos))

        # Whichever node is patched, a value that is computed alone is that of the whole run.
        for node in random.Random(number).sample(trace.graph.nodes, 4):
            if node.outputs and node.outputs[0].type.dtype == "float64":
                assert_same(trace.patched({node.id: same}).result, trace.result)
                other = patched.patched({node.id: lambda value: value + 1})
                alone = tuple(other.value(value.node) for value in trace.graph.returned)
                assert_same((alone, other(*inputs(xp), same)), (other.result, other.result))
        assert_same(sample, after)
