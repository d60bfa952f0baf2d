"""Random graphs, for the tests of layout with and without a browser."""

import random

import numpy as np

import jitviz as jv


def tangled_trace(seed):
    def tangle(x):
        chance, values = random.Random(seed), [x]
        for group in range(8):
            with jv.scope(f"g{'x' * group}"):
                for _ in range(chance.randint(1, 9)):
                    function = chance.choice([np.add, np.maximum, np.arctan2, np.hypot])
                    values.append(function(chance.choice(values), chance.choice(values[-4:])))
        return values[-1]

    return jv.trace(tangle, np.ones(3))
