"""The types that an op takes and gives. ONNX Runtime is asked, since it knows its own ops too."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from jitviz.lowering.ort.graph.net import Op


class Formal(NamedTuple):
    constraint: str  # parameters with the same one have the same type
    types: frozenset[str]  # such as "tensor(float16)"


class Signature(NamedTuple):
    """A formal parameter for each input and output that the op has."""

    inputs: list[Formal]
    outputs: list[Formal]


def signature_of(op: Op, opsets: Mapping[str, int]) -> Signature | None:
    found = _formals(op.domain, op.op_type, opsets.get(op.domain, 1))
    if found is None or (op.inputs and not found.inputs):
        return None
    # The last of a schema's parameters may stand for many.
    inputs, outputs = (
        [formals[min(at, len(formals) - 1)] for at in range(len(names))]
        for formals, names in zip(found, (op.inputs, op.outputs), strict=True)
    )
    return Signature(inputs, outputs)


@cache
def _formals(domain: str, op_type: str, version: int) -> Signature | None:
    schemas = [
        item for item in _schemas().get((domain, op_type), ()) if item.since_version <= version
    ]
    if not schemas:
        return None
    schema = max(schemas, key=lambda item: item.since_version)
    inputs, outputs = (
        [Formal(item.typeStr, frozenset(item.types)) for item in side]
        for side in (schema.inputs, schema.outputs)
    )
    return Signature(inputs, outputs)


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for schema in get_all_operator_schema():
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found
