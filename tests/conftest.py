"""What holds for every test: markers by folder, their guard, and verified graphs."""

import sys
import tempfile
from pathlib import Path

import pytest

from jitviz.errors import GraphError
from jitviz.ir import GraphBuilder
from tests import releases
from tests.devices import plugin as devices
from tests.outside import Guard

TESTS = Path(__file__).parent
# One worker runs all of such a folder, so that only one browser or cluster competes for the cores.
ONE_WORKER = {"browser", "cluster"}
MARKERS = {*ONE_WORKER, "breadth", "front_end", "kernel", "package_build", "pretrained", "slow"}
GUARD = Guard()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that have a marker")
    parser.addoption("--firefox", choices=["main", "all"], help="browser tests to run there too")
    parser.addoption("--device", help="PyTorch's default device: standin, cuda or mps")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    GUARD.install(patch)
    if device := config.getoption("device"):
        devices.use(device)
    if config.getoption("numprocesses", None):  # the workers inherit these
        for library in ("OMP", "OPENBLAS", "MKL"):
            patch.setenv(f"{library}_NUM_THREADS", "1")
    if config.getoption("quick"):  # the guard does not see into a test's child processes
        empty = tempfile.TemporaryDirectory()
        config.add_cleanup(empty.cleanup)
        patch.setenv("HF_HUB_CACHE", empty.name)
        patch.setenv("HF_HUB_OFFLINE", "1")


def pytest_ignore_collect(collection_path, config):
    # Left out before they are imported: PyTorch's op database changes its flags.
    if collection_path.name == "breadth":
        return not config.getoption("markexpr").startswith("breadth")
    if collection_path.name == "on_device":
        return not config.getoption("device")
    if releases.rule_against(collection_path.as_posix()):
        return True
    return (config.getoption("quick") and collection_path.name in MARKERS) or None


def pytest_make_parametrize_id(val, argname):
    # An archive's bytes hold the time, and all workers must collect the same names.
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)  # ahead of `-m` and xdist, which read the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        path = item.path.relative_to(TESTS)
        folders = MARKERS.intersection(path.parts)
        for name in folders:
            item.add_marker(name)
        # A file's tests share its fixtures, so they stay together too.
        item.add_marker(pytest.mark.xdist_group(min(folders & ONE_WORKER, default=path.stem)))
    if device := config.getoption("device"):
        config.hook.pytest_deselected(items=[i for i in items if not devices.applies(i, device)])
        items[:] = [item for item in items if devices.applies(item, device)]
    is_quick = config.getoption("quick")
    left_out = {
        item
        for item in items
        if (is_quick and markers_of(item)) or releases.rule_against(item.nodeid)
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_report_header():
    return [f"left out, since {rule.reason}: {', '.join(rule.tests)}" for rule in releases.RULES]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    GUARD.markers = markers_of(item)
    try:
        return (yield)
    finally:
        GUARD.markers = None


@pytest.fixture(autouse=True)
def no_error_is_left_in_hand():
    """One that is would join the tracebacks of all the later tests in its worker."""
    before = sys.exception()
    yield
    assert sys.exception() is before


def markers_of(item):
    return MARKERS.intersection(marker.name for marker in item.iter_markers())


@pytest.fixture(autouse=True, scope="session")
def verify_each_pass():
    """Verify every graph that a pass or an importer finishes."""
    finish = GraphBuilder.finish

    def finish_and_verify(builder, outputs=()):
        graph = finish(builder, outputs)
        try:
            graph.verify()
        except GraphError as error:
            # This failure is no `Exception`, so the code under test cannot catch it.
            pytest.fail(f"a pass built a broken graph: {error}")
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GraphBuilder, "finish", finish_and_verify)
        yield
