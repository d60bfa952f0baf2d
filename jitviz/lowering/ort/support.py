"""Ops for which the providers have no kernel, and running those in another type."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx
from onnx import TensorProto, helper

from jitviz.errors import BackendError
from jitviz.lowering.ort.net import Additions, Net, Op, Role
from jitviz.lowering.ort.sessions import engine_of, kernel_options

# For integers, the types that hold all their values. float64 can only lose digits.
_STAND_INS: dict[int, tuple[int, ...]] = {
    **dict.fromkeys(
        (
            TensorProto.BOOL,
            TensorProto.INT8,
            TensorProto.UINT8,
            TensorProto.INT16,
            TensorProto.UINT16,
        ),
        (TensorProto.INT32, TensorProto.INT64),
    ),
    **dict.fromkeys((TensorProto.INT32, TensorProto.UINT32), (TensorProto.INT64,)),
    TensorProto.DOUBLE: (TensorProto.FLOAT,),
}


class Support:
    """A session names only the first op that it cannot run, so this tries each kind alone."""

    def __init__(self, providers: list[Any]) -> None:
        self._providers = providers
        self._runs: dict[Any, bool] = {}

    def lacking(self, net: Net) -> list[Op]:
        return [op for op in net.ops if not self._has_kernel(net, op, net.types)]

    def recast(self, net: Net) -> Net:
        """With casts around each op that runs only on wider integers, or not on float64."""
        new, types = Additions(net), dict(net.types)
        for op in net.ops:
            if self._has_kernel(net, op, types) or not self._add_recast(net, op, new, types):
                new.ops.append(op)
        return replace(net, ops=new.ops, types=types)

    def _add_recast(self, net: Net, op: Op, new: Additions, types: dict[str, int]) -> bool:
        if op.domain or not op.inputs or op.op_type == "Cast":
            return False
        schema = onnx.defs.get_schema(op.op_type, net.opsets[""])
        # The type of the data: that of the first output, if an input shares it.
        given = [formal.type_str for formal in schema.inputs]
        data = schema.outputs[0].type_str if schema.outputs[0].type_str in given else given[0]
        inputs, outputs = (
            {at: name for at, name in enumerate(names) if name and _kind(formals, at) == data}
            for names, formals in ((op.inputs, schema.inputs), (op.outputs, schema.outputs))
        )
        own = next((types[name] for name in inputs.values()), 0)
        stem = f"{op.outputs[0]}_recast"
        other = replace(
            op,
            inputs=tuple(f"{stem}_in{at}" if at in inputs else n for at, n in enumerate(op.inputs)),
            outputs=tuple(f"{stem}{at}" if at in outputs else n for at, n in enumerate(op.outputs)),
        )
        for element in _STAND_INS.get(own, ()):
            types.update(dict.fromkeys((other.inputs[at] for at in inputs), element))
            types.update(dict.fromkeys((other.outputs[at] for at in outputs), element))
            if self._has_kernel(net, other, types):
                for at, name in inputs.items():
                    new.add("Cast", [name], other.inputs[at], op, Role.WORK, to=element)
                new.ops.append(other)
                for at, name in outputs.items():
                    new.add("Cast", [other.outputs[at]], name, op, Role.WORK, to=own)
                return True
        return False

    def _has_kernel(self, net: Net, op: Op, types: dict[str, int]) -> bool:
        """Where a type is unknown, the real session has the last word."""
        known = {name: types[name] for name in op.reads if name in types}
        kind = (op.domain, op.op_type, *map(types.get, op.inputs), op.attribute("to"))
        if len(known) < len(set(op.reads)):
            return True
        if kind not in self._runs:
            inputs = [helper.make_tensor_value_info(*item, None) for item in known.items()]
            alone = Net([op], {}, inputs, [name for name in op.outputs if name], net.opsets)
            try:
                engine_of(alone, kernel_options(), self._providers)
                self._runs[kind] = True
            except BackendError as error:
                signs = ("NOT_IMPLEMENTED", "Type Error", "is not a registered")
                self._runs[kind] = not any(sign in str(error) for sign in signs)
        return self._runs[kind]


def _kind(formals: Any, position: int) -> str:
    """The last of a schema's parameters may stand for many."""
    return formals[min(position, len(formals) - 1)].type_str
