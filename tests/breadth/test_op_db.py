"""Every op of PyTorch's OpInfo database is right or refused, in each stage and on extreme values.

`-k "op_db and pool"` picks ops, and `--lf` those that failed last. Each op's outcome is saved in
`build/op_db/`, and `python -m tests.breadth.test_op_db` counts what is there.
"""

import json
from collections import Counter
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest

pytestmark = [pytest.mark.breadth, pytest.mark.filterwarnings("ignore")]

RESULTS = Path(__file__).parents[2] / "build" / "op_db"
SWEEP = "tests.breadth.op_sweep"


def pytest_generate_tests(metafunc):
    # Importing the database takes seconds and changes PyTorch's flags, so the suite leaves it out.
    is_wanted = not metafunc.config.option.markexpr.startswith("not ")
    metafunc.parametrize("name", import_module(SWEEP).OPS if is_wanted else [])


def test_op(name, tmp_path):
    RESULTS.mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps({"sweep": {"verdict": "crashed"}}))
    outcomes = import_module(SWEEP).sweep(name, tmp_path)
    saved = {stage: {"verdict": item.verdict, **asdict(item)} for stage, item in outcomes.items()}
    path.write_text(json.dumps(saved, indent=1))
    assert not {stage: item.wrong for stage, item in outcomes.items() if item.wrong}


if __name__ == "__main__":
    counts = {}
    for path in sorted(RESULTS.glob("*.json")):
        for stage, outcome in json.loads(path.read_text()).items():
            counts.setdefault(stage, Counter())[outcome["verdict"]] += 1
    for stage, count in counts.items():
        print(stage, dict(count))
