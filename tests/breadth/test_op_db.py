"""Every op of PyTorch's OpInfo database is right or refused, in each stage and on extreme values.

`-k "op_db and pool"` picks ops, and `--lf` those that failed last. Each op's outcome is saved in
`build/op_db/`, and `python -m tests.breadth.test_op_db` counts what is there.
"""

import json
import re
from collections import Counter
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")

RESULTS = Path(__file__).parents[2] / "build" / "op_db"
SWEEP = "tests.breadth.op_sweep"
# Only these may be refused by lowering. Every other op must lower.
MAY_BE_REFUSED = re.compile(
    # Draws, and results that are uninitialised, complex, sparse or no arrays
    r"rand|bernoulli|cauchy|exponential|geometric|normal\b|multinomial|uniform|rrelu|fractional"
    r"|empty|resize|as_strided\.partial|complex|^c(double|float|half)|polar|fft\.|stft|sparse"
    r"|allclose|broadcast_shapes"
    # Factorisations
    r"|linalg\.|cholesky|^lu|qr|svd|lowrank|pinverse|logdet|nuc|matrix_exp|triangular_solve"
    # Special functions and other rarities
    r"|special\.|igamma|polygamma|^i0|gcd|lcm|frexp|nextafter|histogram|hash|nonzero_static"
    r"|segment_reduce|ctc_loss|chunked"
)


def pytest_generate_tests(metafunc):
    # Importing the database takes seconds, which counting the results has no need of.
    metafunc.parametrize("name", import_module(SWEEP).OPS)


def test_op(name, tmp_path):
    RESULTS.mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps({"sweep": {"verdict": "crashed"}}))
    outcomes = import_module(SWEEP).sweep(name, tmp_path)
    saved = {stage: {"verdict": item.verdict, **asdict(item)} for stage, item in outcomes.items()}
    path.write_text(json.dumps(saved, indent=1))
    assert not {stage: item.wrong for stage, item in outcomes.items() if item.wrong}
    if outcomes and not MAY_BE_REFUSED.search(name):
        assert outcomes["lowering"].right or not outcomes["lowering"].refused


if __name__ == "__main__":
    counts = {}
    for path in sorted(RESULTS.glob("*.json")):
        for stage, outcome in json.loads(path.read_text()).items():
            counts.setdefault(stage, Counter())[outcome["verdict"]] += 1
    for stage, count in counts.items():
        print(stage, dict(count))
