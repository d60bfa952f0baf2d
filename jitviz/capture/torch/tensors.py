"""Which value each live tensor is. Tensors are held weakly, and never changed."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.recorder import Recorder
from jitviz.capture.torch.generators import Generators
from jitviz.dialects.torch import (
    DIALECT,
    bytes_of,
    dense_layout,
    dense_type,
    inner_tensors,
    is_dense,
    is_generator,
    private,
)
from jitviz.dialects.torch.packing import unpacked
from jitviz.ir import NO_KWARGS, Form, Kind, Node, Value

_ARRAY, _GENERATOR, _CONSTANT = Form.ARRAY, Form.GENERATOR, Kind.CONSTANT
_PLAIN = (Tensor, torch.nn.Parameter)


class Tensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # All by id. The weak reference tells an entry from that of an earlier object there.
        self.values: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._buffers: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self.generators = Generators(recorder)
        self._labels: dict[int, tuple[weakref.ref[Any], str]] = {}
        # By a packed object's hash, which is its address: it, and the call that packs it.
        self._packed: dict[int, tuple[Any, Any]] = {}
        self._packed_names: Counter[str] = Counter()
        self.unfilled: dict[Value, tuple[int, ...]] = {}  # from `empty`, with their strides
        self.grad_owners: dict[int, weakref.ref[Any]] = {}

    def name(self, tensor: Any, label: str) -> None:
        """Say what a tensor or generator around the call is called."""
        if not is_generator(tensor):
            self._labels[id(tensor)] = (weakref.ref(tensor), label)
            if type(tensor) not in _PLAIN:
                for part, inner in inner_tensors(tensor).items():
                    self.name(inner, f"{label}.{part}")
        elif not self.generators.knows(tensor):
            self.enter(tensor, Kind.CONSTANT, label)

    def known(self, tensor: Any) -> Value | None:
        entry = self.values.get(id(tensor))
        return entry[1] if entry and tensor is not None and entry[0]() is tensor else None

    def value_of(self, tensor: Tensor) -> Value:
        """The tensor's value. One that no op has made is a parameter, or a hidden view."""
        entry = self.values.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            return entry[1]
        named = self._labels.get(id(tensor))
        if named is not None and named[0]() is tensor:
            return self._enter_weight(tensor, *named)
        base = self.buffer_of(tensor)
        if base and self._is_hidden_view(tensor, base):
            return self._view_of(base, tensor)
        owner = self.grad_owners.pop(id(tensor), lambda: None)()
        if owner is None or private.grad_of(owner) is not tensor:
            return self.enter(tensor, _CONSTANT, None)
        holder = self.value_of(owner)
        label = f"{self._recorder.graph.nodes[holder.node].label or 'tensor'}.grad"
        value = self.enter(tensor, Kind.CONSTANT, label)
        self._recorder.guard("torch.has_grad", (holder, value), True)
        return value

    def enter(self, tensor: Any, kind: Kind, label: str | None) -> Value:
        """Add an input or parameter."""
        base, known = self.buffer_of(tensor), self.known(tensor)
        if base is not None and base not in self._recorder.recall.originals:
            base = None  # a block declares an input of what it has made, which then starts anew
        output = (tensor, DIALECT.type_of(tensor), base)
        value = self._recorder.external(output, DIALECT.layout(tensor), kind, label)
        if known is None or self._recorder.graph.nodes[known.node].kind is not Kind.INPUT:
            self.bind(tensor, value)
        return value

    def _enter_weight(self, tensor: Tensor, reference: weakref.ref[Any], label: str) -> Value:
        """`enter`, made quick for a new tensor with a storage of its own."""
        if not is_dense(tensor) or id(storage := tensor.untyped_storage()) in self._buffers:
            base = self.buffer_of(tensor)
            is_computed = base not in self._recorder.recall.originals
            if base and is_computed and base.type.dtype == dense_type(tensor).dtype:
                return self._view_of(base, tensor)  # the call made it, as by copying a module
            return self.enter(tensor, _CONSTANT, label)
        output = (tensor, dense_type(tensor), None)
        value = self._recorder.external(output, dense_layout(tensor), _CONSTANT, label)
        self.values[id(tensor)] = (reference, value)
        self._buffers[id(storage)] = (weakref.ref(storage), value)
        return value

    def record_dense(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        operands: list[Value],
        result: Tensor,
        time_ns: int,
    ) -> Node:
        """Record and bind the usual op, which writes nothing and gives one dense tensor."""
        storage = result.untyped_storage()
        entry = self._buffers.get(id(storage))
        base = entry[1].buffer if entry is not None and entry[0]() is storage else None
        outputs = ((result, dense_type(result), base),)
        node = self._recorder.record(op, args, kwargs, operands, outputs, time_ns)
        value = node.outputs[0]
        self.values[id(result)] = (weakref.ref(result), value)
        if base is None:
            self._buffers[id(storage)] = (weakref.ref(storage), value)
        return node

    def bind(self, tensor: Any, value: Value) -> None:
        form = value.type.form
        if form is _GENERATOR:
            self.generators.bind(tensor, value)
            return
        self.values[id(tensor)] = (weakref.ref(tensor), value)
        if value.base is None and form is _ARRAY:
            storage = tensor.untyped_storage()
            self._buffers[id(storage)] = (weakref.ref(storage), value)

    def bind_storage(self, storage: torch.UntypedStorage, value: Value) -> None:
        self._buffers[id(storage)] = (weakref.ref(storage), value)

    def buffer_of(self, tensor: Tensor) -> Value | None:
        """The first tensor's value that held this one's storage."""
        return self.holder_of(tensor.untyped_storage()) if is_dense(tensor) else None

    def holder_of(self, storage: torch.UntypedStorage) -> Value | None:
        entry = self._buffers.get(id(storage))
        return entry[1] if entry is not None and entry[0]() is storage else None

    def _is_hidden_view(self, tensor: Tensor, base: Value) -> bool:
        """`nn.Parameter(x)` and `as_subclass` make a view that no op reports.

        But a tensor from before the trace may share an input's storage too, as two batches do.
        """
        node = self._recorder.graph.nodes[base.node]
        if node.kind is not Kind.INPUT:
            return base not in self._recorder.recall.originals
        layout = self._recorder.graph.layouts[node.id]
        return tensor.storage_offset() == layout.storage_offset and tensor.shape == base.type.shape

    def _view_of(self, base: Value, tensor: Tensor) -> Value:
        geometry = (list(tensor.shape), list(tensor.stride()), tensor.storage_offset())
        outputs = [(tensor, DIALECT.type_of(tensor), base.buffer)]
        node = self._recorder.record(
            "aten.as_strided.default", (base, *geometry), NO_KWARGS, (base,), outputs
        )
        self.bind(tensor, node.outputs[0])
        return node.outputs[0]

    def check_filled(self, value: Value, tensor: Any) -> None:
        """Call before a read. If no op has filled a new tensor, a compiled kernel did, unseen."""
        recorder = self._recorder
        buffer = value.buffer
        strides = self.unfilled.pop(buffer, None)
        if strides is not None and buffer not in recorder.last_writer:
            with private.hidden_from_modes():  # the tensor at hand may be a view of a part
                whole = bytes_of(tensor.untyped_storage()).view(getattr(torch, buffer.type.dtype))
                shape: Any = buffer.type.shape
                whole = whole.as_strided(shape, strides, 0)
            recorder.loans.record_write(buffer, whole)
            recorder.met_unseen_code = True

    def unpack(self, packed: torch.ScriptObject) -> tuple[Any, ...] | None:
        """A quantised layer's weights, named after its scope, in the call that packs them."""

        def name(tensor: Tensor, role: str) -> Tensor:
            named = self._labels.get(id(tensor))
            if named is None or named[0]() is not tensor:
                scope, _ = self._recorder.location or self._recorder.locator.locate()
                label = f"{scope.path}.{role}".lstrip(".")
                earlier = self._packed_names[label]
                self._packed_names[label] += 1
                self.name(tensor, f"{label}_{earlier}" if earlier else label)
            return tensor

        if hash(packed) not in self._packed:
            with private.modes_disabled():
                self._packed[hash(packed)] = (packed, unpacked(packed, name))
        return self._packed[hash(packed)][1]

    def storage_value(self, storage: torch.UntypedStorage) -> Value:
        """A value whose tensor has this storage."""
        value = self.holder_of(storage)
        if value is None:
            value = self._recorder.constant(bytes_of(storage))
            self.bind_storage(storage, value)
        return value
