"""Lifetimes in files, and the traces that have none."""

import numpy as np
import pytest
import torch
from msgspec import msgpack

import jitviz as jv
from jitviz import container
from jitviz.traces.file_format import FORMAT, LIFETIMES, LIFETIMES_VERSION
from tests.storage import sample


@pytest.mark.parametrize("weights", [True, False])
def test_memory_survives_saving(tmp_path, weights):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimiser = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimiser.step()

    traced = jv.trace(step, torch.ones(64, 8))
    traced.save(tmp_path / "once.jvt", weights=weights)
    jv.load(tmp_path / "once.jvt").save(tmp_path / "twice.jvt", weights=weights)
    loaded = jv.load(tmp_path / "twice.jvt").memory()
    assert loaded.to_frame().equals(traced.memory().to_frame())
    assert repr(loaded) == repr(traced.memory())


@pytest.mark.parametrize("version", range(1, LIFETIMES_VERSION + 1))
def test_each_versions_sample_opens(version):
    loaded = jv.load(sample.FOLDER / f"lifetimes-v{version}.jvt").memory()
    fresh = sample.trace().memory()
    assert (loaded.peak, loaded.resident) == (fresh.peak, fresh.resident)


def test_traces_with_no_lifetimes_say_so(tmp_path):
    traced = jv.trace(lambda x: -x + 1, np.ones(2))
    jv.testing.assert_matches(traced, tmp_path / "reference.jvt", update=True)
    older = jv.load(sample.FOLDER / "v1.jvt")
    imported = jv.load(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
    for other in (older, imported, traced.patched({1: abs}), jv.load(tmp_path / "reference.jvt")):
        with pytest.raises(jv.JitvizError, match="has no lifetimes"):
            other.memory()


def rewritten(path, change):
    jv.trace(np.negative, np.ones(2)).save(path)
    parts = container.read(path, FORMAT).parts
    record = msgpack.decode(parts[LIFETIMES])
    change(record)
    container.write(path, FORMAT, parts | {LIFETIMES: msgpack.encode(record)})
    return path


@pytest.mark.parametrize(
    ("column", "items"), [(0, [0, 9]), (1, [0, 1]), (2, [16, -1]), (2, [16]), (3, [None, 0])]
)
def test_malformed_lifetimes_are_refused(tmp_path, column, items):
    path = rewritten(tmp_path / "bad.jvt", lambda record: record[1].__setitem__(column, items))
    with pytest.raises(jv.FormatError):
        jv.load(path)


def test_a_file_with_newer_lifetimes_still_opens(tmp_path):
    loaded = jv.load(rewritten(tmp_path / "new.jvt", lambda record: record.__setitem__(0, 99)))
    with pytest.raises(jv.JitvizError, match="has no lifetimes"):
        loaded.memory()
