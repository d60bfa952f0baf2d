"""A reference file: a `.jvt` without values, and with a summary as one more part."""

from contextlib import suppress
from pathlib import Path

from msgspec import Raw, msgpack

from jitviz import container
from jitviz.errors import FormatError, UsageError
from jitviz.storage import COMPRESSED
from jitviz.storage.arrays import blaming
from jitviz.storage.records import Record, Reference, check, reference
from jitviz.testing.projections import Projection
from jitviz.testing.summary import Result, Summary
from jitviz.traces import loading, saving
from jitviz.traces.data import RunData
from jitviz.traces.file_format import FORMAT
from jitviz.traces.trace import Trace, data_of

VERSION = 1
_PART = "summary"
_NOTICE = "This is a reference file of assert_matches. It has a summary in place of its values."


class SummaryRecord(Record):
    results: dict[str, Result]
    plain: dict[str, float | str]
    projections: list[tuple[Reference, Projection]]
    digests: list[tuple[Reference, int]]


def write(data: RunData, summary: Summary, path: Path) -> None:
    if path.suffix.lower() != ".jvt" and path.is_file():
        with path.open("rb") as file:
            start = file.read(16)
        if start and container.kind_of(start) != FORMAT.kind:
            raise UsageError(
                f"{path} is no trace, and would be lost: give a name that ends in .jvt"
            )
    record = SummaryRecord(
        summary.results,
        summary.plain,
        [(reference(value), item) for value, item in summary.projections.items()],
        [(reference(value), item) for value, item in summary.digests.items()],
    )
    parts = saving.portable_parts(data, [_NOTICE]) | {_PART: msgpack.encode((VERSION, record))}
    with suppress(OSError):  # writing then says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    container.write(path, FORMAT, parts, (*COMPRESSED, _PART))


def read(path: container.FilePath) -> tuple[Trace, Summary | None]:
    """Any `.jvt` file, and its summary if it is a reference file."""
    source = container.read(path, FORMAT)
    trace = loading.from_container(source)
    if _PART not in source.parts:
        return trace, None
    version, encoded = source.decode(_PART, tuple[int, Raw])
    if version > VERSION:
        raise FormatError(
            f"{source.name} was written by a newer jitviz: upgrade to compare with it"
        )
    with blaming(source.name):
        record = msgpack.decode(encoded, type=SummaryRecord)
        summary = Summary(data_of(trace).as_run(), record.results, record.plain)
        nodes = summary.run.nodes
        summary.projections = {nodes[at].outputs[i]: item for (at, i), item in record.projections}
        summary.digests = {nodes[at].outputs[i]: item for (at, i), item in record.digests}
        for result in record.results.values():
            summary.value_of(result)
        results = [result.projection for result in record.results.values()]
        check(all(map(_is_whole, [*results, *summary.projections.values()])), "a bad projection")
    return trace, summary


def _is_whole(projection: Projection) -> bool:
    width = projection.numbers().size
    return width == projection.size or (width < projection.size and width.bit_count() == 1)
