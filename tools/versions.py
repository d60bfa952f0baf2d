"""Installs the wheel beside other releases of Python and PyTorch, and runs tests there.

    python -m tools.versions [--core] ENVIRONMENT... [-- PYTEST_ARGUMENT...]

An environment is one of those below, or any pair such as `3.12/2.9`. PyTorch is a CPU build from
conda-forge, so this needs micromamba. Environments are kept in .venv/versions.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / ".venv" / "versions"


class Environment(NamedTuple):
    python: str
    torch: str
    at_floors: bool = False  # whether each dependency is the oldest that pyproject.toml allows


# Each is the newest pair of its kind that conda-forge builds for the CPU.
ENVIRONMENTS = {
    "oldest": Environment("3.11", "2.6", at_floors=True),
    "old-torch": Environment("3.13", "2.6"),
    "newest-torch": Environment("3.13", "2.14"),
    "newest-python": Environment("3.14", "2.10"),
}
# The quick tests that lean most on PyTorch's and Python's internals.
CORE = (
    "capture/test_bytecode.py",
    "capture/test_many_traces.py",
    "capture/test_programs.py",
    "capture/test_torch_backward.py",
    "capture/test_torch_idioms.py",
    "capture/test_torch_private.py",
    "capture/test_torch_releases.py",
    "importers/test_torch.py",
    "lowering/test_imported.py",
    "lowering/test_programs.py",
    "memory/test_torch_memory.py",
    "replay/test_optimisers.py",
    "training/test_stopping.py",
    "trie/test_compile.py",
    "trie/test_watch.py",
    "views/test_graph_table.py",
)
# Its kernel starts outside the checkout, and so imports the wheel.
FIRST_NOTEBOOK = ("tests/kernel/test_notebooks.py", "-k", "01_trace")
_WHICH_TORCH = (
    "import importlib.metadata as m; print(m.version('torch'), m.files('torch')[0].locate())"
)


def floors() -> list[str]:
    """`name==version` for each `name>=version` that a user may install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    listed = [item for name in extras.keys() - {"dev", "test"} for item in extras[name]]
    others = (item for item in project["dependencies"] + listed if not item.startswith("jitviz["))
    return sorted({_at_floor(item) for item in others})


def _at_floor(requirement: str) -> str:
    found = re.fullmatch(r"([\w-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
    if found is None:
        raise ValueError(f"{requirement} needs a floor in pyproject.toml")
    return f"{found[1]}=={found[2]}"


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def build_wheel() -> Path:
    folder = FOLDER / "wheel"
    shutil.rmtree(folder, ignore_errors=True)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
    return next(folder.glob("*.whl"))


def install(environment: Environment, wheel: Path) -> Path:
    """Returns the environment's Python. Exits if pip has replaced its PyTorch."""
    prefix = FOLDER / f"{environment.python}-{environment.torch}{'-floors' * environment.at_floors}"
    python = prefix / "bin" / "python"
    if not python.exists():
        packages = f"python={environment.python}", f"pytorch={environment.torch}.*=cpu*", "pip"
        create = "micromamba", "create", "--yes", "--quiet", "--no-pyc", "--override-channels"
        run(*create, "--channel", "conda-forge", "--prefix", prefix, *packages)
    constraints = prefix / "constraints.txt"
    constraints.write_text("\n".join(floors() if environment.at_floors else []), encoding="utf-8")
    before = subprocess.check_output([python, "-c", _WHICH_TORCH])
    pip = python, "-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore"
    run(*pip, "--force-reinstall", "--no-deps", wheel)
    run(*pip, "--constraint", constraints, f"{wheel}[test]")
    if subprocess.check_output([python, "-c", _WHICH_TORCH]) != before:
        sys.exit(f"installing {wheel.name} replaced PyTorch {environment.torch}")
    return python


def passes(python: Path, is_core: bool, arguments: list[str]) -> bool:
    pytest = [str(python), "-m", "pytest", "-o", "cache_dir=" + str(python.parents[1] / "pytest")]
    chosen = [f"tests/{name}" for name in CORE] if is_core else []
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadgroup"]
    commands = [*pytest, *workers, "--quick", *chosen, *arguments], [*pytest, *FIRST_NOTEBOOK]
    statuses = [subprocess.run(command, cwd=ROOT).returncode for command in commands]
    return not any(statuses)


def _environment(name: str) -> Environment:
    python, torch = ENVIRONMENTS[name][:2] if name in ENVIRONMENTS else name.split("/")
    return ENVIRONMENTS.get(name) or Environment(python, torch)


def main(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", nargs="+", type=_environment)
    parser.add_argument("--core", action="store_true", help="run only the core of the quick tests")
    options = parser.parse_args(words[:split])
    if not shutil.which("micromamba"):
        parser.error("micromamba is not on PATH")
    wheel, outcomes = build_wheel(), {}
    for environment in options.environments:
        outcomes[environment] = passes(
            install(environment, wheel), options.core, words[split + 1 :]
        )
    for (python, torch, at_floors), passed in outcomes.items():
        name = f"Python {python}, PyTorch {torch}{', all floors' * at_floors}"
        print(f"{name}: {'passed' if passed else 'FAILED'}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
