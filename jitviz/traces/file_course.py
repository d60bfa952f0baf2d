"""The part of a `.jvt` file that says what ran inside subgraphs. Earlier releases pass over it."""

from msgspec import Raw, msgpack

from jitviz import container
from jitviz.analysis.bodies.course import Course
from jitviz.dialects import flow_of
from jitviz.dialects.flow import Loop
from jitviz.ir import Stats
from jitviz.ir.nesting import Nesting, Rounds
from jitviz.storage import Unpacker
from jitviz.storage.arrays import ArrayWriter
from jitviz.storage.records import Index, Record, Reference, check
from jitviz.traces.data import RunData
from jitviz.traces.file_format import Statistics
from jitviz.traces.interior import Birth

COURSE, COURSE_VERSION = "course", 1

_Rounds = tuple[Index, ...]


class CourseRecord(Record):
    """Nodes go by the ids of the frame."""

    taken: list[tuple[Index, _Rounds, Index]]
    stats: list[tuple[Reference, Statistics]] | None
    drawn: list[tuple[Index, _Rounds, list[Index]]]  # the indices of arrays
    # The first NaN, in a file that lacks the values to search for it: path, rounds, statistics.
    birth: tuple[list[Index], _Rounds, Statistics | None, str] | None


def course_parts(data: RunData, writer: ArrayWriter | None) -> dict[str, container.Part]:
    """Without a `writer` the file holds no values."""
    interior = data.interior()
    if interior is None or (course := interior.course) is None:
        return {}
    ids, stats = interior.nesting.ids, None
    if course.stats is not None:
        stats = [
            ((node_id, value.index), course.stats[value])
            for node, node_id in ids.items()
            for value in node.outputs
            if value in course.stats
        ]
    drawn: list[tuple[int, Rounds, list[int]]] = []
    for (node, rounds), arrays in course.drawn.items():
        indices = [writer.add(array) if writer else None for array in arrays]
        if None not in indices:
            drawn.append((ids[node], rounds, indices))  # type: ignore[arg-type]
    taken = [(ids[node], rounds, number) for (node, rounds), number in course.taken.items()]
    birth = data.birth() if writer is None and data.stats is not None else None
    record = CourseRecord(taken, stats, drawn, birth)  # type: ignore[arg-type]
    return {COURSE: msgpack.encode((COURSE_VERSION, record))}


def read_course(source: container.Container, unpacker: Unpacker, data: RunData) -> None:
    version, encoded = source.decode(COURSE, tuple[int, Raw])
    if version > COURSE_VERSION:  # the rest of a newer file is still of use
        return
    with unpacker.checking():
        record, nodes = msgpack.decode(encoded, type=CourseRecord), Nesting(data.graph).nodes
        course = data.course = Course()
        flows = {at: flow_of(nodes[at]) for at in {at for at, _, _ in record.taken}}
        for at, rounds, number in record.taken:
            fits = isinstance(flows[at], Loop) or number < len(nodes[at].subgraphs)
            check(flows[at].is_interpreted and fits, "the course of the run is malformed")
            course.taken[nodes[at], rounds] = number
        if record.stats is not None:
            course.stats = {nodes[at].outputs[i]: Stats(*item) for (at, i), item in record.stats}
        for at, rounds, indices in record.drawn:
            pairs = zip(nodes[at].outputs, indices, strict=True)
            course.drawn[nodes[at], rounds] = [unpacker.array_for(*pair) for pair in pairs]
        if record.birth is not None and (interior := data.interior()):
            path, rounds, stats, doubt = record.birth
            is_whole = all(nodes[at] in interior.inlined.positions for at in path)
            check(is_whole and bool(stats or not path), "the first NaN is malformed")
            interior.birth = Birth(path, rounds, stats and Stats(*stats), doubt)
