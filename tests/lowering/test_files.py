"""The lite runtime, .jvm and .jvdebug files, and symbolicating."""

import random
import subprocess
import sys

import msgspec
import numpy as np
import pytest

import jitviz as jv
from jitviz import container, lite
from jitviz.lite.manifest import FORMAT
from jitviz.lowering.debug import file as debug_file
from jitviz.lowering.debug.info import table_of
from tests.compare import assert_same
from tests.lowering import models, sample
from tests.lowering.models import Lookup, error_of, line_of

MODULE, DEBUG = sample.FOLDER / "v1.jvm", sample.FOLDER / "v1.jvdebug"

LITE_PROCESS = """
import sys, numpy as np, jitviz.lite
module = jitviz.lite.load(sys.argv[1])
print(module.embed(np.ones((2, 3), np.int64)).shape)
print([*sys.modules.keys() & {"jitviz.ir", "torch", "pandas", "ipywidgets", "onnx"}])
module(np.full((2, 3), 100), scale=2.0)
"""


@pytest.fixture(scope="module")
def saved(tagger_low, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "my tagger é.jvm"
    tagger_low.save(path)
    return path


def test_a_bad_index_in_a_lite_process_is_traced_to_its_line(saved):
    command = [sys.executable, "-c", LITE_PROCESS, saved]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.splitlines() == ["(2, 8)", "[]"]
    assert "BackendError" in process.stderr and "secret_table" not in process.stderr
    text = jv.symbolicate(process.stderr, saved.with_suffix(".jvdebug"))
    assert "top(Tagger)::forward > hidden_lookup(Lookup) > secret_table(Embedding)" in text
    assert f'File "{models.__file__}", line {line_of(Lookup, "tanh")}, in forward' in text
    assert text.endswith("self.secret_table(ids).tanh()  <--- HERE")


def test_lite_gives_plain_containers_of_numpy_arrays(tagger, saved, ids):
    module = lite.load(saved)
    result = module(ids=ids.numpy(), scale=2.0)
    assert result["extra"][1:] == (None, "tag") and type(result["logits"]) is np.ndarray
    assert error_of(result, tagger(ids, scale=2.0)) < 1e-6
    assert getattr(module, "__backend_debug_info").get_debug_info_map() is None


def test_a_jvm_holds_no_scope_path_or_source(saved):
    content = saved.read_bytes()
    for word in (
        "secret",
        "hidden",
        "head",
        "Tagger",
        "Lookup",
        "models",
        "aten",
        "torch",
        "tests",
    ):
        assert word.encode() not in content


def test_methods_share_their_weights(saved):
    assert sum(name.startswith("weight") for name in container.read(saved, FORMAT).parts) == 1


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (sample.arguments(1, 2, 3), {}, r"shape \(2,\).*jv.lower\(jv.trace"),
        (sample.arguments(1.0, 2.0), {}, "dtype int64"),
        (({"ids": [1, 2]}, np.ones(2, "f")), {}, "NumPy array"),
        (({"di": np.ones(2, int)}, np.ones(2, "f")), {}, "keys"),
        (sample.arguments(1, 2)[:1], {}, "missing argument total"),
        (sample.arguments(1, 2), {"scale": 3.0}, "scale was 2.0"),
        (sample.arguments(1, 2), {"size": 1}, "takes batch, total"),
    ],
)
def test_lite_refuses_other_calls(args, kwargs, message):
    with pytest.raises(jv.JitvizError, match=message):
        lite.load(MODULE)(*args, **kwargs)


def test_files_of_version_1_still_open():
    module, ours, eager = lite.load(MODULE), sample.arguments(3, 49), sample.arguments(3, 49)
    result, expected = module(*ours), sample.make_score()(*eager)
    assert_same([result["rest"], ours], [expected["rest"], eager])
    assert result["best"] == expected["best"]
    with pytest.raises(jv.BackendError) as raised:
        module(*sample.arguments(3, 50))
    assert 'batch["ids"], axis=0)  <--- HERE' in jv.symbolicate(raised.value, DEBUG)


def test_a_guard_fails_in_lite_before_any_write():
    batch, total = sample.arguments(0, 0)
    with pytest.raises(jv.ReplayError, match="guard") as raised:
        lite.load(MODULE)(batch, total)
    assert (total == 1).all()
    assert "if rows.sum() > 0:" in jv.symbolicate(str(raised.value), DEBUG)


def test_a_stale_debug_file_is_refused(tmp_path):
    sample.lowered().save(tmp_path / "m.jvm")
    with pytest.raises(jv.BackendError) as raised:
        lite.load(tmp_path / "m.jvm")(*sample.arguments(3, 50))
    with pytest.raises(jv.FormatError, match="stale"):
        jv.symbolicate(raised.value, DEBUG)
    with pytest.raises(jv.FormatError, match="lowered module, not a debug file"):
        jv.symbolicate(raised.value, tmp_path / "m.jvm")
    with pytest.raises(jv.JitvizError, match="no debug handles"):
        jv.symbolicate("Segmentation fault", DEBUG)


def test_a_debug_file_has_the_whole_table(tagger_low, saved):
    info = debug_file.read(saved.with_suffix(".jvdebug"))
    assert info.to_frame().equals(tagger_low.debug_info.to_frame())
    assert table_of(info).kernels == table_of(tagger_low.debug_info).kernels


def test_what_cannot_be_saved(conv_trace, tmp_path):
    def appending(items):
        items.append(items[0] * 2)

    with pytest.raises(jv.JitvizError, match="interpreter back end cannot be saved"):
        jv.lower(conv_trace, "interpreter").save(tmp_path / "m.jvm")
    with pytest.raises(jv.JitvizError, match="changes a list"):
        jv.lower(jv.trace(appending, [np.ones(2)])).save(tmp_path / "m.jvm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("path", "read"), [(MODULE, lite.load), (DEBUG, debug_file.read)])
def test_damage_and_newer_versions_are_refused(path, read, tmp_path):
    content, rng, copy = path.read_bytes(), random.Random(0), tmp_path / path.name
    for _ in range(50):
        at = rng.randrange(20, len(content))
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            copy.write_bytes(damaged)
            with pytest.raises(jv.FormatError):
                read(copy)
    copy.write_bytes(content[:16] + b"\x63" + content[17:])
    with pytest.raises(jv.FormatError, match="newer jitviz"):
        read(copy)


ODD_ITEMS = (
    None,
    True,
    -1,
    0,
    1,
    7,
    2**40,
    2**63,
    0.5,
    "",
    "x",
    "float64",
    "items",
    [],
    [0],
    {},
    b"",
)


def mutated(item, rng):
    """With one item, at any depth, replaced, dropped or repeated."""
    if not isinstance(item, list | dict) or not item or rng.random() < 0.08:
        return rng.choice(ODD_ITEMS)
    key = rng.choice(list(item) if isinstance(item, dict) else range(len(item)))
    changed, chance = item.copy(), rng.random()
    if chance < 0.05:
        del changed[key]
    elif chance < 0.1 and isinstance(item, list):
        changed.append(item[key])
    else:
        changed[key] = mutated(item[key], rng)
    return changed


def fuzzed(path, form, names, count):
    """Containers with right checksums around wrong content."""
    parts, rng = container.read(path, form).parts, random.Random(0)
    for _ in range(count):
        name = rng.choice([name for name in parts if name.startswith(names)])
        if name.startswith("model"):
            content = bytearray(parts[name])
            content[rng.randrange(len(content))] = rng.randrange(256)
        else:
            content = msgspec.msgpack.encode(mutated(msgspec.msgpack.decode(parts[name]), rng))
        yield container.pack(form, parts | {name: content})


def test_fuzzed_modules_raise_only_our_errors():
    opened = 0
    for data in fuzzed(MODULE, FORMAT, ("manifest", "model"), 1500):
        try:
            module = lite.from_bytes(data, threads=1)
        except jv.FormatError:
            continue
        opened += 1
        try:
            module(*sample.arguments(3, 4))
        except jv.JitvizError:
            continue
    assert 0 < opened < 1500


def test_fuzzed_debug_files_raise_only_format_errors(tmp_path):
    opened = 0
    for data in fuzzed(DEBUG, debug_file.FORMAT, ("tables", "content"), 1000):
        (tmp_path / "m.jvdebug").write_bytes(data)
        try:
            info = debug_file.read(tmp_path / "m.jvdebug")
        except jv.FormatError:
            continue
        opened += 1
        assert "Debug handle" in jv.symbolicate(jv.BackendError("failed", range(20)), info)
    assert 0 < opened < 1000


def test_a_guard_on_the_wrong_output_fails_as_a_guard():
    stored = container.read(MODULE, FORMAT)
    manifest = msgspec.msgpack.decode(stored.parts["manifest"])
    manifest["methods"]["forward"]["checks"][0]["outputs"] = [1]
    parts = stored.parts | {"manifest": msgspec.msgpack.encode(manifest)}
    with pytest.raises(jv.ReplayError, match="guard"):
        lite.from_bytes(container.pack(FORMAT, parts))(*sample.arguments(3, 4))


def test_a_model_cannot_read_a_file(tmp_path, monkeypatch):
    stored = container.read(MODULE, FORMAT)
    manifest = msgspec.msgpack.decode(stored.parts["manifest"])
    manifest["methods"]["forward"]["weights"] = []
    (tmp_path / "weights").write_bytes(bytes(1200))
    monkeypatch.chdir(tmp_path)
    parts = stored.parts | {"manifest": msgspec.msgpack.encode(manifest)}
    with pytest.raises(jv.FormatError, match="cannot be loaded"):
        lite.from_bytes(container.pack(FORMAT, parts))
