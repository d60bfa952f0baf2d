"""Giving two loaded programs the same input, where their files hold none or different ones."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from inspect import BoundArguments
from typing import NamedTuple

import numpy as np

from jitviz import container
from jitviz.dialects import dialect_named
from jitviz.errors import FormatError, ReplayError, UsageError
from jitviz.ir import Array, Node
from jitviz.runtime.state.trees import Binding
from jitviz.traces.trace import Trace, data_of

Sample = dict[str, np.ndarray]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each with its input's label
# For an open first axis and for any other, in the order tried. A length of 1 comes last, since it
# hides faults: a softmax over it gives 1 whatever the scores are.
_OPEN_LENGTHS = ((2, 32), (1, 32), (2, 2), (1, 1))


class LoadedFile(NamedTuple):
    name: str
    trace: Trace

    @property
    def takes_inputs(self) -> bool:
        """Whether it is a program, and not the record of one run."""
        return data_of(self.trace).value_store.awaits_inputs and bool(self.trace.graph.inputs)

    @property
    def has_inputs(self) -> bool:
        held = data_of(self.trace).value_store.originals
        return all(node.outputs[0] in held for node in self.trace.graph.inputs)


class Shared(NamedTuple):
    notes: list[str]  # what the user should know of the inputs
    is_made_up: bool = False


def share_inputs(files: Sequence[LoadedFile], sample_path: str | None) -> Shared:
    """Run the programs among the files on one sample."""
    programs = [file for file in files if file.takes_inputs]
    records = [file for file in files if not file.takes_inputs]
    if sample_path is not None:
        if not programs:
            raise UsageError("--sample does not apply, since neither file takes new inputs")
        sample, source = _read(sample_path), sample_path
    elif not programs:
        return Shared([])
    elif giver := next((file for file in [*records, *programs] if file.has_inputs), None):
        if records and giver not in records:
            return Shared([f"{giver.name} runs on its own example input."])
        sample, source = _inputs_of(giver), f"the inputs of {giver.name}"
        programs = [file for file in programs if file is not giver]
    elif records:
        raise UsageError(f"{records[0].name} holds no inputs: give its own with --sample FILE")
    else:
        return Shared([_run_on_random(programs)], is_made_up=True)
    return Shared([_run_all(programs, sample, source, is_given=sample_path is not None)])


def _run_on_random(programs: Sequence[LoadedFile]) -> str:
    """A model may leave a length open, and yet work with only some."""
    *first, last = dict.fromkeys(_shapes(programs, *lengths) for lengths in _OPEN_LENGTHS)

    def run(shapes: Shapes) -> str:
        rng = np.random.default_rng(0)
        sample = {label: rng.standard_normal(shape, np.float32) for label, shape in shapes}
        sizes = ", ".join(f"{label}{list(shape)}" for label, shape in shapes)
        return _run_all(programs, sample, f"a seeded random sample ({sizes})", is_given=False)

    for shapes in first:
        with suppress(UsageError):
            return run(shapes)
    return run(last)


def _run_all(programs: Sequence[LoadedFile], sample: Sample, source: str, *, is_given: bool) -> str:
    for file in programs:
        try:
            _run(file, sample)
        except ReplayError as error:
            mend = "" if is_given else " Give its inputs with --sample FILE."
            raise UsageError(f"{file.name} cannot run on {source}: {error}{mend}") from error
    names = " and ".join(file.name for file in programs)
    return f"Ran {names} on {source}."


def _read(path: str) -> Sample:
    with container.reading(path) as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            message = f"{os.fspath(path)} is not a .npy or .npz file of plain arrays"
            raise FormatError(message) from error


def _label(node: Node) -> str:
    return node.label or f"node {node.id}"


def _inputs_of(file: LoadedFile) -> Sample:
    store = data_of(file.trace).value_store
    return {
        _label(node): dialect_named(node.outputs[0].type.library).to_numpy(
            store.original(node, node)
        )
        for node in file.trace.graph.inputs
    }


def _shapes(files: Sequence[LoadedFile], first: int, other: int) -> Shapes:
    """A length that one file leaves open is the other's, and failing that, `first` or `other`."""
    file = max(files, key=lambda file: sum(n.outputs[0].type.size for n in file.trace.graph.inputs))
    named: dict[object, int] = {}
    shapes = []
    for place, node in enumerate(file.trace.graph.inputs):
        kind = node.outputs[0].type
        if "float" not in kind.dtype or kind.shape is None:
            raise UsageError(
                f"{file.name} holds no inputs, and its {_label(node)} of {kind} cannot be made up: "
                "give them with --sample FILE"
            )
        facing = (item for side in files for item in side.trace.graph.inputs[place : place + 1])
        declared = [item.outputs[0].type.shape or () for item in (node, *facing)]
        shape = []
        for axis, name in enumerate(kind.shape):
            lengths = (item[axis] for item in declared if len(item) == len(kind.shape))
            length = next((n for n in lengths if isinstance(n, int)), other if axis else first)
            shape.append(named.setdefault(name, length) if isinstance(name, str) else length)
        shapes.append((_label(node), tuple(shape)))
    return tuple(shapes)


def _converted(data: np.ndarray, node: Node) -> Array:
    kind = node.outputs[0].type
    is_float = "float" in kind.dtype or "complex" in kind.dtype
    extra = {"float": "f", "complex": "fc", "str": "OU"}  # NumPy's letters for kinds of dtype
    fitting = "biu" + "".join(letters for name, letters in extra.items() if name in kind.dtype)
    if ("f" if "float" in data.dtype.name else data.dtype.kind) not in fitting:
        raise ReplayError(f"its {_label(node)} is {kind}, and was given {data.dtype}.")
    if kind.dtype in np.sctypeDict and data.dtype.kind not in "OU":
        with np.errstate(over="ignore"):
            given, data = data, data.astype(kind.dtype)
        if not np.array_equal(*(map(np.isinf, (given, data)) if is_float else (given, data))):
            raise ReplayError(f"its {_label(node)} is {kind}, which cannot hold these numbers.")
    return dialect_named(kind.library).from_numpy(data, kind)


def _run(file: LoadedFile, sample: Sample) -> None:
    """By name if the sample has every input's, and else in order."""
    graph = file.trace.graph
    labels = [_label(node) for node in graph.inputs]
    is_named = set(labels) <= sample.keys()
    if not is_named and (len(sample) != len(labels) or sample.keys() & set(labels)):
        given = ", ".join(name or "one array" for name in sample) or "nothing"
        raise ReplayError(f"it takes {', '.join(labels)}, and was given {given}.")
    ordered = [sample[label] for label in labels] if is_named else list(sample.values())
    pairs = zip(graph.inputs, ordered, strict=True)
    arrays = {node.outputs[0]: _converted(data, node) for node, data in pairs}
    binding = Binding()
    arguments = {name: binding.build(tree, arrays) for name, tree in graph.arguments.items()}
    call = BoundArguments(graph.signature, arguments)
    file.trace(*call.args, **call.kwargs)
