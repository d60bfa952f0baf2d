"""Giving two loaded programs the same input, where their files hold none or different ones."""

import os
import zipfile
from collections.abc import Sequence
from inspect import BoundArguments
from typing import NamedTuple

import numpy as np

from jitviz import container
from jitviz.dialects import dialect_named
from jitviz.errors import FormatError, ReplayError, UsageError
from jitviz.ir import Node
from jitviz.runtime.state.trees import Binding
from jitviz.traces.trace import Trace, data_of

Sample = dict[str, np.ndarray]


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


def share_inputs(files: Sequence[LoadedFile], sample_path: str | None) -> list[str]:
    """Run the programs among the files on one sample. Returns what the user should know of it."""
    programs = [file for file in files if file.takes_inputs]
    records = [file for file in files if not file.takes_inputs]
    if sample_path is not None:
        if not programs:
            raise UsageError("--sample does not apply, since neither file takes new inputs")
        sample, source = _read(sample_path), sample_path
    elif not programs:
        return []
    elif giver := next((file for file in [*records, *programs] if file.has_inputs), None):
        if records and giver not in records:
            return [f"{giver.name} runs on its own example input."]
        sample, source = _inputs_of(giver), f"the inputs of {giver.name}"
        programs = [file for file in programs if file is not giver]
    elif records:
        raise UsageError(f"{records[0].name} holds no inputs: give its own with --sample FILE")
    else:
        sample, source = _random(programs), "a seeded random sample"
    for file in programs:
        try:
            _run(file, sample)
        except ReplayError as error:
            mend = "" if sample_path else " Give its inputs with --sample FILE."
            raise UsageError(f"{file.name} cannot run on {source}: {error}{mend}") from error
    names = " and ".join(file.name for file in programs)
    return [f"Ran {names} on {source}."]


def _read(path: str) -> Sample:
    with container.reading(path) as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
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


def _random(files: Sequence[LoadedFile]) -> Sample:
    """Standard normal, with 1 for each length that the files leave open."""
    rng, sample = np.random.default_rng(0), {}
    file = max(files, key=lambda file: sum(n.outputs[0].type.size for n in file.trace.graph.inputs))
    for node in file.trace.graph.inputs:
        kind = node.outputs[0].type
        if "float" not in kind.dtype or kind.shape is None:
            raise UsageError(
                f"{file.name} holds no inputs, and its {_label(node)} of {kind} cannot be made up: "
                "give them with --sample FILE"
            )
        shape = [length if isinstance(length, int) else 1 for length in kind.shape]
        sample[_label(node)] = rng.standard_normal(shape, np.float32)
    return sample


def _run(file: LoadedFile, sample: Sample) -> None:
    """By name if the sample has every input's, and else in order."""
    graph = file.trace.graph
    labels = [_label(node) for node in graph.inputs]
    is_named = set(labels) <= sample.keys()
    if not is_named and (len(sample) != len(labels) or sample.keys() & set(labels)):
        given = ", ".join(name or "one array" for name in sample) or "nothing"
        raise ReplayError(f"it takes {', '.join(labels)}, and was given {given}.")
    ordered = [sample[label] for label in labels] if is_named else list(sample.values())
    arrays = {}
    for node, data in zip(graph.inputs, ordered, strict=True):
        kind = node.outputs[0].type
        if data.dtype.kind in "fc" and not ("float" in kind.dtype or "complex" in kind.dtype):
            raise ReplayError(f"its {_label(node)} is {kind}, and was given {data.dtype}.")
        if kind.dtype in np.sctypeDict and np.can_cast(data.dtype, kind.dtype, "same_kind"):
            data = data.astype(kind.dtype)
        arrays[node.outputs[0]] = dialect_named(kind.library).from_numpy(data, kind)
    binding = Binding()
    arguments = {name: binding.build(tree, arrays) for name, tree in graph.arguments.items()}
    call = BoundArguments(graph.signature, arguments)
    file.trace(*call.args, **call.kwargs)
