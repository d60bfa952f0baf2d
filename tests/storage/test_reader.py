"""Files of every version open, and no file raises anything but FormatError."""

import contextlib
import copy
import random

import msgspec
import pytest

import jitviz as jv
from jitviz import container
from jitviz.storage import COMPRESSED
from jitviz.storage.records import MAX_NESTING
from jitviz.traces.file_format import FORMAT
from jitviz.traces.trace import data_of
from tests.compare import assert_same
from tests.storage import sample

SAMPLE = sample.FOLDER / f"v{FORMAT.version}.jvt"
ODDITIES = [None, True, -1, 0, 1, 2, 15, 2**31, 2**63, 1.5, "", "torch", "O", b"x", [], [0], {}]


@pytest.mark.parametrize("version", range(1, FORMAT.version + 1))
def test_the_sample_of_each_version_replays(version):
    loaded = jv.load(sample.FOLDER / f"v{version}.jvt")
    inputs, plain_inputs = sample.arguments(3.0), sample.arguments(3.0)
    assert_same(loaded(*inputs), sample.make_step()(*plain_inputs))
    assert_same(inputs[:2], plain_inputs[:2])
    assert_same(loaded.result, sample.make_step()(*sample.arguments()))
    frame = loaded.to_frame()
    assert set(frame.file.dropna()) == {"model.py"}
    assert "shift" in set(frame.scope)
    assert loaded.graph.nodes[-1].site.text.startswith("hidden = hidden +")


def rewrite(path, name, change):
    """Change the sample's part as plain data, and write it with checksums that match."""
    parts = container.read(SAMPLE, FORMAT).parts
    data = msgspec.msgpack.decode(parts[name])
    change(data)
    path.write_bytes(
        container.pack(FORMAT, parts | {name: msgspec.msgpack.encode(data)}, COMPRESSED)
    )


def places_in(data):
    places, pending = [], [data]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], list | dict):
                pending.append(holder[key])
    return places


def mutate(data, rng):
    places = places_in(data)
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    choice = rng.random()
    if choice < 0.1:
        del holder[key]
    elif choice < 0.5 and type(holder[key]) is int:
        holder[key] += rng.choice([-2, -1, 1, 2, 100])
    else:
        holder[key] = copy.deepcopy(rng.choice([*ODDITIES, other[other_key]]))


def open_and_use(path):
    """Whether it loaded. What loads can be shown and saved, and its arrays can be built."""
    try:
        trace = jv.load(path)
    except jv.FormatError:
        return False
    assert len(trace.to_frame()) == len(trace.graph)
    assert str(trace.graph)
    with contextlib.suppress(jv.JitvizError):
        trace.save(path)
        repr(trace.result)
        recall = data_of(trace).value_store
        dict(trace.graph.arrays), dict(recall.originals), dict(recall.kept)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("part", COMPRESSED)
def test_changed_records_with_good_checksums_load_or_are_refused(part, tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        rewrite(tmp_path / "t.jvt", part, lambda data: mutate(data, rng))
        outcomes.add(open_and_use(tmp_path / "t.jvt"))
    assert outcomes == {True, False}


@pytest.mark.slow
def test_changed_bytes_with_good_checksums_load_or_are_refused(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        parts = container.read(SAMPLE, FORMAT).parts
        part = parts[rng.choice(COMPRESSED)]
        part[rng.randrange(len(part))] = rng.randrange(256)
        (tmp_path / "t.jvt").write_bytes(container.pack(FORMAT, parts))
        outcomes.add(open_and_use(tmp_path / "t.jvt"))
    assert outcomes == {True, False}


def nest(tables):
    nodes = tables[5][0][2]
    for _ in range(MAX_NESTING + 1):
        nodes[-1][2] = [[1, *nodes[-1][2]]]


def reach_outside(tables):
    tables[1][0][7] = 10**6


def name_a_module(tables):
    tables[4][0][0] = "os"


def test_a_result_without_its_arrays_is_refused(tmp_path):
    rewrite(tmp_path / "t.jvt", "content", lambda content: content[7][4].pop())
    with pytest.raises(jv.FormatError, match="the result lacks an array"):
        jv.load(tmp_path / "t.jvt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(nest, "nested more than 100"), (reach_outside, "outside its memory"), (name_a_module, "os")],
)
def test_a_malformed_record_is_named(change, cause, tmp_path):
    rewrite(tmp_path / "t.jvt", "tables", change)
    with pytest.raises(jv.FormatError, match=f"t.jvt is damaged: .*{cause}"):
        jv.load(tmp_path / "t.jvt")
