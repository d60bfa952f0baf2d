import subprocess
import sys

import pytest

import jitviz as jv

SCRIPT = """import sys, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.0)
for x in map(float, sys.argv[1:]):
    optimizer.zero_grad()
    (weight * x).log().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("numbers", ["1 2 0 3", "1 2"])
def test_watch_saves_only_a_step_that_fails(numbers, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "jitviz", "watch", "train.py", "--", *numbers.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "0" in numbers:
        assert done.returncode == 1 and "saved step 2" in done.stderr, done.stderr
        found = jv.load(tmp_path / "train.jvt").first_nonfinite()
        assert (found.op, found.user_line) == ("aten.log.default", 6)
    else:
        assert done.returncode == 0 and "Checked 2 updates" in done.stderr, done.stderr
        assert not (tmp_path / "train.jvt").exists()
