"""The program behind samples/. Run this module to write the sample of a new summary version."""

from pathlib import Path

import numpy as np

import jitviz as jv
from jitviz.testing.reference_file import VERSION

FOLDER = Path(__file__).parent / "samples"


def trace(scale=2.0):
    def program(x):
        waves = np.sin(x) * scale
        masked = np.where(x[:40] > 5, waves[:40], -np.inf).astype(np.float32)
        return {"waves": waves, "masked": masked, "best": waves[:9].argsort(), "rate": 0.5}

    return jv.trace(program, np.arange(150_000) * 0.37)


if __name__ == "__main__":
    jv.testing.assert_matches(trace(), FOLDER / f"v{VERSION}.jvt", update=True)
