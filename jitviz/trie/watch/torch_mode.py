"""The dispatch mode that puts PyTorch's ops through a watch's trie."""

import os
import sys
from collections.abc import Mapping
from functools import wraps
from types import FrameType
from typing import Any
from weakref import ref

import torch

from jitviz.capture.frames import outwards
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch import DIALECT, private
from jitviz.ir import NO_KWARGS, Kind, Value, map_leaves
from jitviz.ir.files import OWN_FOLDER
from jitviz.trie.op import ROOT_SCOPE, STEP_INPUT, Opaque, ScalarInput, TrieOp, literal_key
from jitviz.trie.watch.compiles import note_eager_calls
from jitviz.trie.watch.stepper import Stepper

_Tensor = torch.Tensor
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LITERALS = (
    bool,
    str,
    float,
    complex,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_READS = (bool, int, float, complex)
_LOADERS = os.path.dirname(torch.utils.data.__file__) + os.sep
_FLOAT = ScalarInput(float)

# By the op's id, since hashing an op runs Python code. A name of None means: not an array op.
_NAMES: dict[int, tuple[str | None, Any]] = {}


def _name_of(op: Any) -> str | None:
    name = str(op) if isinstance(op, private.OpOverload) else f"torch.{op.name()}"
    _NAMES[id(op)] = (None if name.startswith(("profiler.", "prim.")) else name), op
    return _NAMES[id(op)][0]


class WatchMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would import Dynamo and wrap each op; `never_compile` does the job

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would run eagerly, and stay so

    def __init__(self, stepper: Stepper, skips_loaders: bool) -> None:
        super().__init__()
        self._stepper = stepper
        self._skips_loaders = skips_loaders
        self.paused = False
        # For each tensor that the step has met, by id: a weak reference, and its position.
        self._places: dict[int, tuple[Any, tuple[int, int]]] = {}
        self._inputs = 0
        self._stamp: object = None

    def start(self, cleanup: Cleanup) -> None:
        cleanup.callback(self._stop)
        _SWAPS.use(cleanup)
        private.push_mode(self)

    def _stop(self) -> None:
        self.paused = True
        private.remove_mode(self)
        self._places.clear()

    @private.never_compile
    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or NO_KWARGS
        known = _NAMES.get(id(op))
        name = known[0] if known else _name_of(op)
        if self.paused or name is None or private.current_compile() is not None:
            return op(*args, **kwargs)
        if name == "aten.detach.default" and _is_first_run_check(sys._getframe()):
            return op(*args, **kwargs)
        stepper = self._stepper
        if stepper.compiles.past_limit:
            note_eager_calls(stepper, sys._getframe())
        stepper.make_room()
        cache = stepper.cache
        if self._stamp is not cache._stamp:
            self._places, self._inputs, self._stamp = {}, 0, cache._stamp
        floats: list[float] = []
        inputs = self._inputs
        key = (name, *self._parts(args, floats))
        if kwargs:
            key = (*key, *zip(kwargs, self._parts(kwargs.values(), floats), strict=True))
        position = cache._current._depth
        added = None
        if (hit := stepper.find(key, floats)) is None:
            # A loader's ops are never in the trie, so only a miss can be one.
            if self._skips_loaders and _is_loading(sys._getframe()):
                self._forget_inputs(inputs, (args, dict(kwargs)))
                return op(*args, **kwargs)
            added = self._new_op(op, name, position, args, kwargs)
            added.key, added.floats = key, floats
            stepper.add(added, sys._getframe().f_back)
        result = op(*args, **kwargs)
        if isinstance(result, _Tensor):
            self._places[id(result)] = ref(result), (position, 0)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, _Tensor):
                    self._places[id(item)] = ref(item), (position, index)
        elif type(result) in _READS and (read := hit._op if hit is not None else added):
            read.kind = Kind.GUARD
            if type(result) is bool and result not in read.answers:
                read.answers += (result,)
        return result

    def _parts(self, arguments: Any, floats: list[float]) -> list[Any]:
        """Each argument's part of the key. A tensor's has its type too, which data may decide."""
        parts: list[Any] = []
        for item in arguments:
            kind = type(item)
            if kind is int or item is None:
                parts.append(item)
            elif isinstance(item, _Tensor):
                place = self._places.get(id(item))
                if place is None or place[0]() is not item:
                    place = self._places[id(item)] = ref(item), (STEP_INPUT, self._inputs)
                    self._inputs += 1
                if kind in _PLAIN and not item.is_nested:
                    parts.append((place[1], item.shape, item.dtype, item.device))
                else:
                    parts.append((place[1], *_described(item)))
            elif kind is list or kind is tuple:
                parts.append((list, *self._parts(item, floats)))
            elif kind is float and self._stepper.floats_are_data:
                floats.append(item)
                parts.append(float)
            else:
                parts.append(literal_key(item) if kind in _LITERALS else kind)
        return parts

    def _forget_inputs(self, first: int, arguments: Any) -> None:
        def forget(leaf: Any) -> None:
            _, (node, index) = self._places.get(id(leaf), (None, (0, 0)))
            if node == STEP_INPUT and index >= first:
                del self._places[id(leaf)]

        map_leaves(arguments, forget)
        self._inputs = first

    def _new_op(
        self, op: Any, name: str, position: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> TrieOp:
        recorded = {key: self._recorded(item) for key, item in kwargs.items()} or NO_KWARGS
        return TrieOp(
            position, Kind.OP, name, tuple(map(self._recorded, args)), recorded, (), ROOT_SCOPE,
            None, parameters=_parameters_of(op),
        )  # fmt: skip

    def _recorded(self, item: Any) -> Any:
        kind = type(item)
        if isinstance(item, _Tensor):
            return Value(*self._places[id(item)][1], DIALECT.type_of(item))
        if kind is list or kind is tuple:
            return [self._recorded(part) for part in item]
        if kind is float and self._stepper.floats_are_data:
            return _FLOAT
        return item if kind is int or item is None or kind in _LITERALS else Opaque(kind.__name__)


def _allow_swaps(undo: Cleanup) -> None:
    """`swap_tensors`, which `Module.to` may call, refuses a tensor that has a weak reference."""
    owner: Any = torch.utils
    swap = owner.swap_tensors

    @wraps(swap)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        for mode in private.active_modes():
            if isinstance(mode, WatchMode):
                mode._places.pop(id(t1), None)
                mode._places.pop(id(t2), None)
        swap(t1, t2)

    set_attribute(undo, owner, "swap_tensors", swap_tensors)


_SWAPS = SharedPatch(_allow_swaps)


def _is_loading(frame: FrameType) -> bool:
    return any(outer.f_code.co_filename.startswith(_LOADERS) for outer in outwards(frame))


def _is_first_run_check(frame: FrameType) -> bool:
    """Whether the check of a new compiled graph made this op, and did not just pass it on."""
    is_own = True
    for outer in outwards(frame):
        if private.is_first_run_check(outer.f_code):
            return is_own
        is_own = outer.f_code.co_filename.startswith(OWN_FOLDER)  # a watch's mode, or a trace's
        if not is_own and outer.f_code.co_name != "__call__":  # the op's, between two modes
            break
    return False


def _described(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same parts for a subclass or a nested tensor, whose shape may not be had."""
    return DIALECT.type_of(tensor).shape, tensor.dtype, tensor.device


_PARAMETERS: dict[int, tuple[str, ...]] = {}


def _parameters_of(op: Any) -> tuple[str, ...]:
    if id(op) not in _PARAMETERS:
        arguments = private.schema_of(op).arguments if isinstance(op, private.OpOverload) else ()
        _PARAMETERS[id(op)] = tuple(item.name for item in arguments if not item.kwarg_only)
    return _PARAMETERS[id(op)]
