"""A real ETRecord and ETDump, held to ExecuTorch's Inspector."""

import os
import sys
from pathlib import Path

import pytest
import torch

import jitviz as jv
from tests.importers.models import Block, Net

pytestmark = pytest.mark.slow


class PartlyDelegated(Net):
    def forward(self, x):
        return torch.cumsum(self.head(self.blocks(x)), 1).max(0).values


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    # Imported here, so that collecting the other tests does not wait for it.
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    folder, x = tmp_path_factory.mktemp("executorch"), torch.randn(2, 32)
    with pytest.MonkeyPatch.context() as patch:
        # It runs flatc, which lies beside the interpreter.
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        whole, block = (torch.export.export(net, (x,)) for net in (PartlyDelegated(), Block()))
        for name, methods, partitioner in (
            ("xnn", {"forward": whole}, [XnnpackPartitioner()]),
            ("plain", {"forward": whole}, None),
            ("named", {"encode": block}, None),
            ("both", {"encode": block, "forward": whole}, [XnnpackPartitioner()]),
        ):
            program = to_edge_transform_and_lower(
                methods, partitioner=partitioner, generate_etrecord=True
            ).to_executorch()
            stem = str(folder / name)
            Path(f"{stem}.pte").write_bytes(program.buffer)
            program.get_etrecord().save(f"{stem}.etrecord")
            loaded = Runtime.get().load_program(
                f"{stem}.pte", enable_etdump=True, debug_buffer_size=2**20
            )
            for method in methods:
                loaded.load_method(method).execute([x])
            loaded.write_etdump_result_to_file(f"{stem}.etdump", f"{stem}.bin")
    return folder


@pytest.mark.front_end
@pytest.mark.parametrize("name", ["xnn", "plain"])
def test_handles_delegates_and_timings_are_the_inspectors(files, name):
    from executorch.devtools import Inspector

    record, dump = str(files / f"{name}.etrecord"), str(files / f"{name}.etdump")
    info = jv.load(record, trust=True, etdump=dump)
    frame = info.to_frame().set_index("handle")
    blocks = Inspector(etdump_path=dump, etrecord=record).event_blocks
    events = [event for block in blocks for event in block.events if event.name.endswith("_CALL")]

    assert len(events) >= 3
    for event in events:
        is_delegate = event.name == "DELEGATE_CALL"
        rows = frame.loc[list(event.debug_handles) if is_delegate else [event.debug_handles]]
        assert set(rows.op) <= set(event.op_types)
        assert set(rows.delegate.dropna()) == ({"XnnpackBackend"} if is_delegate else set())
        same = [other for other in events if other.debug_handles == event.debug_handles]
        total = sum(other.perf_data.avg for other in same)
        assert rows.time_us.iloc[0] == pytest.approx(total * 1000)
    assert {"blocks.0.linear", "head"} <= set(frame.scope)
    assert frame.line.notna().all()
    assert jv.show(info) is not None


def test_each_method_has_its_own_handles_and_timings(files):
    alone, named, both = (
        jv.load(files / f"{name}.etrecord", trust=True, etdump=files / f"{name}.etdump").to_frame()
        for name in ("xnn", "named", "both")
    )
    assert set(named.method) == {"encode"}
    assert both.handle.is_unique
    for method, single in (("forward", alone), ("encode", named)):
        own = both[both.method == method]
        assert (list(own.method_handle), list(own.line)) == (list(single.handle), list(single.line))
        assert own.time_us.notna().any()
        assert single.time_us.notna().any()


def test_a_record_opens_without_a_dump_but_not_without_trust(files):
    frame = jv.load(files / "xnn.etrecord", trust=True).to_frame()
    assert len(frame) and frame.time_us.isna().all()
    with pytest.raises(jv.FormatError, match="trust=True"):
        jv.load(files / "xnn.etrecord")


@pytest.mark.parametrize(
    ("name", "etdump", "cause"),
    [
        ("xnn.pte", None, "Open its ETRecord"),
        ("xnn.etdump", None, "is an ETDump"),
        ("xnn.etrecord", "xnn.pte", "is not an ETDump"),
        ("xnn.etrecord", "plain.etdump", "from another program"),
    ],
)
def test_a_wrong_file_is_named(files, name, etdump, cause):
    options = {"etdump": files / etdump} if etdump else {}
    with pytest.raises(jv.FormatError, match=cause):
        jv.load(files / name, trust=True, **options)
