"""What a user is told where their PyTorch lacks something, simulated by taking it away."""

import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch._dynamo

import jitviz as jv
from jitviz.dialects.torch import releases
from tests.releases import ALL_RULES, RELEASE
from tools import versions

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("2.6.0+cu118", "Flying needs PyTorch 2.10 or later, and this is 2.6.0"),
        ("2.9.0a0+50eac81", "Flying needs PyTorch 2.10 or later, and this is 2.9.0a0"),
        ("2.31.0.dev20300101", r"Flying needs torch._C._fly, which PyTorch 2.31\S* lacks: use .*"),
    ],
)
def test_a_missing_name_gives_one_line(version, line, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(jv.JitvizError, match=f"^{line}$"):
        releases.need("torch._C:_fly", "torch._wings:fly", feature="Flying", since="2.10")


def test_a_name_is_refused_only_when_it_is_used():
    assert releases.need("torch:_fly", "torch:sin") is torch.sin
    assert releases.needed_when_called("torch:sin") is torch.sin
    fly = releases.needed_when_called("torch:_fly", "Flying")
    with pytest.raises(jv.JitvizError, match=r"Flying needs torch\._fly"):
        fly(1, high=True)


@pytest.mark.parametrize(
    "feature",
    [
        lambda x: jv.inspect_compiled(torch.sin, (x,)),
        lambda x: jv.lower(jv.trace(lambda x: x.sin(), x), dynamic={"x": {0: "length"}}),
    ],
)
def test_a_newer_feature_names_the_release_that_it_needs(feature, monkeypatch):
    x = torch.ones(3)
    if RELEASE >= (2, 13):
        jv.trace(torch.sin, x)
        monkeypatch.setattr(releases, "release", lambda: "2.12.1")
        for name in [*filter(re.compile(r"jitviz\.dialects\..*symbolic").match, sys.modules)]:
            package, _, module = name.rpartition(".")
            if package in sys.modules:
                monkeypatch.delattr(sys.modules[package], module)
            monkeypatch.delitem(sys.modules, name)
    with pytest.raises(jv.JitvizError, match=r"^.* needs PyTorch 2\.13 or later, and this is \S+$"):
        feature(x)


def test_our_formulas_replace_the_exporters_on_every_release():
    def tiny(x):
        return x.log1p(), x.diagonal()

    x = torch.tensor([[1e-10, torch.nan], [1e-20, 1e-30]])
    lowered = jv.lower(jv.trace(tiny, torch.ones(2, 2)))
    torch.testing.assert_close(lowered(x), tiny(x), rtol=1e-5, atol=0, equal_nan=True)


def test_a_watch_that_cannot_hear_the_compiler_says_so_and_goes_on(monkeypatch):
    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", lambda request: None)
    warning = pytest.warns(jv.JitvizWarning, match="recompiles and graph breaks needs .* sees none")
    with warning, jv.watch() as watch:
        for length in watch.each([2, 2, 3]):
            torch.ones(length).sin()
    assert watch.steps().misses.tolist() == [2, 0, 2]


@pytest.fixture
def archive(tmp_path):
    """It is told for TorchScript by its members, and no PyTorch can read it."""
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as written:
        written.writestr("m/constants.pkl", "")
    return tmp_path / "m.pt"


def removed(*args, **kwargs):
    raise RuntimeError("TorchScript has been removed")


@pytest.mark.parametrize("keeps_name", [False, True])
def test_without_torchscript_a_file_is_not_called_damaged(keeps_name, archive, monkeypatch):
    monkeypatch.setattr(torch.jit, "load", removed, raising=False)
    if not keeps_name:
        monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(jv.JitvizError, match=r"has no TorchScript.*PyTorch 2\.6 to 2\.") as raised:
        jv.load(archive, trust=True)
    assert "damaged" not in str(raised.value) and "\n" not in str(raised.value)


def test_a_file_is_damaged_only_where_torchscript_works(archive):
    with pytest.raises(jv.FormatError, match="damaged"):
        jv.load(archive, trust=True)


def test_the_supported_releases_are_the_same_everywhere():
    tested = {environment.torch for environment in versions.ENVIRONMENTS.values()}
    assert {releases.OLDEST, releases.NEWEST_TESTED} <= tested
    manual = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    floors = dict(floor.split("==") for floor in versions.floors())
    assert floors["torch"] == releases.OLDEST
    assert [name for name, floor in floors.items() if f"`{name}` {floor}" not in manual] == []


def test_every_rule_and_core_file_names_tests_that_exist():
    files = [*(ROOT / "tests").rglob("test_*.py"), *ROOT.glob("docs/*.md"), ROOT / "README.md"]
    known = "".join(path.as_posix() + path.read_text(encoding="utf-8") for path in files)
    names = [re.sub(r".*::|[][].*", "", part) for rule in ALL_RULES for part in rule.tests]
    assert [name for name in (*names, *versions.CORE) if name not in known] == []
