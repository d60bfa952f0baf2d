"""Ops for which the providers have no kernel, and running those in another type."""

from contextlib import suppress
from dataclasses import replace

from onnx import TensorProto, helper

from jitviz.errors import BackendError
from jitviz.lite.engine import Provider
from jitviz.lowering.ort.graph.net import Net, Op, Role, all_ops, element_type
from jitviz.lowering.ort.graph.schemas import signature_of
from jitviz.lowering.ort.graph.sessions import kernel_engine
from jitviz.lowering.ort.passes.rewriter import Rewriter

_SMALL_INTEGERS = map(element_type, ("bool", "int8", "uint8", "int16", "uint16"))
# For integers, the types that hold all their values. float64 can only lose digits.
_OTHER_TYPES: dict[int, tuple[int, ...]] = {
    **dict.fromkeys(_SMALL_INTEGERS, (TensorProto.INT32, TensorProto.INT64)),
    **dict.fromkeys((TensorProto.INT32, TensorProto.UINT32), (TensorProto.INT64,)),
    TensorProto.DOUBLE: (TensorProto.FLOAT,),
}


class Support:
    """A session names only the first op that it cannot run, so this tries each kind alone."""

    def __init__(self, providers: list[Provider]) -> None:
        self._providers = providers
        self._runs: dict[tuple[object, ...], bool] = {}

    def lacking(self, net: Net) -> list[Op]:
        """An op alone has no shapes, for which a session may write it out in other ops."""
        found = [op for op in all_ops(net.ops) if not self._has_kernel(net, op, net.types)]
        with suppress(BackendError):
            if found and kernel_engine(net, self._providers):
                return []
        return found

    def recast(self, net: Net) -> Net:
        """With casts around each op that runs only on wider integers, or not on float64."""
        new = Rewriter(net)
        for op in net.ops:
            if self._has_kernel(net, op, new.types) or not self._add_recast(net, op, new):
                new.ops.append(op)
        return new.net()

    def _add_recast(self, net: Net, op: Op, new: Rewriter) -> bool:
        schema, types = signature_of(op, net.opsets), new.types
        if op.domain or not op.inputs or op.op_type in ("Cast", "BitCast") or schema is None:
            return False
        # The type of the data: that of the first output, if an input shares it.
        given = [formal.constraint for formal in schema.inputs]
        data = schema.outputs[0].constraint if schema.outputs[0].constraint in given else given[0]
        inputs, outputs = (
            {at: n for at, n in enumerate(names) if n and formals[at].constraint == data}
            for names, formals in ((op.inputs, schema.inputs), (op.outputs, schema.outputs))
        )
        own = next((types[name] for name in inputs.values()), 0)
        stem = f"{op.outputs[0]}_recast"
        reads = tuple(f"{stem}_in{at}" if at in inputs else n for at, n in enumerate(op.inputs))
        makes = tuple(f"{stem}{at}" if at in outputs else n for at, n in enumerate(op.outputs))
        other = replace(op, inputs=reads, outputs=makes)
        for element in _OTHER_TYPES.get(own, ()):
            types |= {reads[at]: element for at in inputs} | {makes[at]: element for at in outputs}
            if self._has_kernel(net, other, types):
                for at, name in inputs.items():
                    new.emit(op, "Cast", [name], reads[at], Role.WORK, to=element)
                new.ops.append(other)
                for at, name in outputs.items():
                    new.emit(op, "Cast", [makes[at]], name, Role.WORK, to=own)
                return True
        return False

    def _has_kernel(self, net: Net, op: Op, types: dict[str, int]) -> bool:
        """Where a type is unknown, the real session has the last word."""
        known = {name: types[name] for name in op.reads if name in types}
        kind = (op.domain, op.op_type, *map(types.get, op.inputs), op.attribute("to"))
        if len(known) < len(set(op.reads)) or op.bodies:
            return True
        if kind not in self._runs:
            inputs = [helper.make_tensor_value_info(*item, None) for item in known.items()]
            alone = Net([op], {}, inputs, [name for name in op.outputs if name], net.opsets)
            try:
                kernel_engine(alone, self._providers)
                self._runs[kind] = True
            except BackendError as error:
                signs = ("NOT_IMPLEMENTED", "Type Error", "is not a registered")
                self._runs[kind] = not any(sign in str(error) for sign in signs)
        return self._runs[kind]
