"""Installs jitviz as users do, in a clean environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jitviz as jv

ROOT = Path(__file__).parents[2]
EXTENSION = "share/jupyter/labextensions/jitviz"

MAIN_JOB = """
import importlib.util, sys
from pathlib import Path
import numpy as np
import jitviz as jv

assert Path(jv.__file__).is_relative_to(sys.prefix)
heavy = ["torch", "onnx", "onnxruntime", "dask", "distributed", "jupyterlab"]
assert not any(map(importlib.util.find_spec, heavy))

def model(x):
    return np.tanh(x @ x.T).sum(axis=0)

jv.trace(model, np.ones((2, 3))).save("model.jvt")
trace, x = jv.load("model.jvt"), np.arange(6.0).reshape(2, 3) / 9
np.testing.assert_array_equal(trace(x), model(x))
assert "numpy.tanh" in trace.to_frame().op.tolist()
output, _ = jv.show(trace)._repr_mimebundle_()
assert "tanh" in output["image/svg+xml"]
assert "application/vnd.jupyter.widget-view+json" in output
try:
    jv.lower(trace)
except jv.JitvizError as error:
    print(error)
"""


def run(*command, cwd, path=os.environ["PATH"], fails=False):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | {"PATH": path}, capture_output=True, text=True
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def no_programs(tmp_path_factory):
    """A PATH with no Node and no compiler on it."""
    return str(tmp_path_factory.mktemp("empty"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, with nothing built."""
    folder = tmp_path_factory.mktemp("source") / "jitviz"
    local = [".git", ".venv", "node_modules", "__pycache__", ".*_cache", ".hypothesis", "shared"]
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*local))
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in ["init", "add .", "commit --no-gpg-sign --no-verify -m all", "clean -xdf"]:
        run(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, no_programs, tmp_path_factory):
    """Built from the sdist, with no Node and no compiler."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, cwd=repository)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=folder, path=no_programs)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return wheel


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_base_install_does_the_main_job(
    source, wheel, repository, environment, no_programs, tmp_path
):
    def call(program, *arguments, path=no_programs):
        return run(environment / "bin" / program, *arguments, cwd=tmp_path, path=path)

    call("pip", "uninstall", "--yes", "jitviz")
    if source == "wheel":
        call("pip", "install", "--no-compile", wheel)
    else:
        url = f"jitviz @ git+file://localhost{repository}"
        call("pip", "install", "--no-compile", url, path=os.environ["PATH"])

    (tmp_path / "job.py").write_text(MAIN_JOB)
    assert "'onnx' extra" in call("python", "job.py")
    is_compiled = call("python", "-c", "import jitviz.speedups as s; print(s.ENABLED)")
    assert is_compiled.strip() == str(source == "git")
    call("jitviz", "view", "model.jvt", "-o", "page.html")
    assert (tmp_path / "page.html").stat().st_size > 50_000
    assert jv.__version__ in call("jitviz", "--version")

    manifest = json.loads((environment / EXTENSION / "package.json").read_text())
    assert manifest["version"] == jv.__version__
    assert (environment / EXTENSION / manifest["jupyterlab"]["_build"]["load"]).is_file()
    assert (environment / "etc/jupyter/jupyter_server_config.d/jitviz.json").is_file()


def test_the_wheel_holds_the_whole_package_and_its_licences(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (bundled,) = (archive.read(name) for name in names if "third-party-licenses" in name)

    tracked = run("git", "ls-files", "jitviz", cwd=repository).splitlines()
    built = [f"jitviz/views/static/{name}.js" for name in ("views", "loader", "picture")]
    assert {name for name in names if name.startswith("jitviz/")} == {*tracked, *built}
    assert "jitviz/py.typed" in names
    licences = f"jitviz-{jv.__version__}.dist-info/licenses"
    assert {f"{licences}/LICENSE", f"{licences}/NOTICE"} <= names
    # NOTICE says that no library is bundled.
    assert json.loads(bundled) == {"packages": []}
    assert "dependencies" not in json.loads((repository / "extension/package.json").read_text())


def test_a_wheel_with_the_speedups_serves_every_later_python(wheel, tmp_path):
    (sdist,) = wheel.parent.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    (compiled,) = tmp_path.glob("*-cp311-abi3-*.whl")
    with zipfile.ZipFile(wheel) as pure, zipfile.ZipFile(compiled) as archive:
        assert {*archive.namelist()} ^ {*pure.namelist()} == {"jitviz/speedups/_native.abi3.so"}


def test_a_checkout_without_node_says_what_it_needs(repository, no_programs, tmp_path):
    command = (sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
    assert "needs Node.js" in run(*command, cwd=tmp_path, path=no_programs, fails=True)


def test_the_lock_file_names_no_registry():
    packages = json.loads((ROOT / "extension/package-lock.json").read_text())["packages"]
    assert packages and not [name for name, package in packages.items() if "resolved" in package]
