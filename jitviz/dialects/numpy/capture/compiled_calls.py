"""Direct calls of compiled code, which have no frame whose arguments could be swapped."""

import sys
from types import FrameType, ModuleType
from typing import Any

from jitviz.capture.bytecode import (
    UNKNOWN,
    Flow,
    Step,
    attribute_of,
    flow_of,
    is_users_frame,
    resolve,
    running_step,
)
from jitviz.capture.call_hook import HOOK
from jitviz.capture.libraries import opaque_compiled_name
from jitviz.capture.patches import Cleanup, interception
from jitviz.dialects.numpy.capture.handover import Handover

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


_LOADS = (*_GLOBAL_LOADS, "LOAD_FAST")


_STORES = ("STORE_NAME", "STORE_FAST")


class CallProxy:
    __slots__ = ("__wrapped__",)

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__wrapped__, name)
        return CallProxy(member) if opaque_compiled_name(member) else member

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        handover, was_inside = Handover(opaque_compiled_name(function) or "call"), HOOK.in_library
        try:
            HOOK.in_library = handover.op
            keywords = {key: handover.real(item) for key, item in kwargs.items()}
            return function(*map(handover.real, args), **keywords)
        finally:
            HOOK.in_library = was_inside
            handover.close()


class CompiledCalls:
    """No hook sees into a compiled call, so code such as `timedelta(seconds=x)` gets a proxy."""

    def __init__(self, undo: Cleanup) -> None:
        self._undo = undo
        self._settled: set[tuple[int, str]] = set()  # by the id of a module or a namespace

    def prepare(self, frame: FrameType) -> None:
        """Call before each piece of the user's code first runs."""
        namespace, flow = frame.f_globals, flow_of(frame.f_code)
        imported: dict[str, object] = {}  # what the code's own imports will give its variables

        def variable(load: Step) -> object:
            found = namespace.get(load.argument, UNKNOWN) if load.op in _GLOBAL_LOADS else UNKNOWN
            found = imported.get(load.argument, found) if load.op in _LOADS else found
            return found.__wrapped__ if type(found) is CallProxy else found

        for step in flow.steps:
            if step.op in ("IMPORT_NAME", "IMPORT_FROM"):
                for store in (user for user in step.users if user.op in _STORES):
                    imported[store.argument] = _imported_by(step)
                    if step.op == "IMPORT_FROM":
                        self._prepare_member(_imported_by(step.operands[0][0]), step, flow)
                        self._undo.callback(_put_back, namespace, store.argument)
            elif step.op in _GLOBAL_LOADS and step.argument not in imported:
                self._prepare_global(namespace, step, variable(step))
            elif step.op == "LOAD_ATTR":
                self._prepare_member(resolve(step.operands[0], variable), step, flow)

    def _prepare_global(self, namespace: dict[str, object], load: Step, item: object) -> None:
        name, key = load.argument, (id(namespace), load.argument)
        if not _is_only_called(load, item):
            self._settled.add(key)  # some code looks at the object itself
            _put_back(namespace, name)
        elif key not in self._settled:
            self._settled.add(key)
            self._undo.callback(_put_back, namespace, name)
            namespace[name] = CallProxy(item)

    def _prepare_member(self, module: Any, load: Step, flow: Flow) -> None:
        name, key = load.argument, (id(module), load.argument)
        is_new = issubclass(type(module), ModuleType) and key not in self._settled
        if is_new and _member_is_only_called(load, attribute_of(module, name), flow):
            self._settled.add(key)
            interception(module, {name: CallProxy(getattr(module, name))}, _applies)(self._undo)


def _is_only_called(load: Step, item: object) -> bool:
    """Whether `item` is a compiled function that is only called, or a class whose methods are."""
    if opaque_compiled_name(item) is None:
        return False
    uses_methods = all(user.op == "LOAD_ATTR" and user.is_only_called for user in load.users)
    return load.is_only_called or (uses_methods and bool(load.users))


def _applies(frame: FrameType, name: str, item: object) -> bool:
    step = running_step(frame) if is_users_frame(frame) else None
    if step is None or step.argument != name:
        return False
    return _member_is_only_called(step, item, flow_of(frame.f_code))


def _member_is_only_called(step: Step, item: object, flow: Flow) -> bool:
    if step.op != "IMPORT_FROM":
        return _is_only_called(step, item)
    names = [user.argument for user in step.users if user.op in _STORES]
    loads = [load for load in flow.steps if load.op in _LOADS and load.argument in names]
    return bool(loads) and all(_is_only_called(load, item) for load in loads)


def _imported_by(step: Step) -> object:
    """What an import gives, if it is absolute and its module is loaded already."""
    if step.op == "IMPORT_FROM":
        return attribute_of(_imported_by(step.operands[0][0]), step.argument)
    level, members = (resolve(operand, lambda _: UNKNOWN) for operand in step.operands)
    name = step.argument if members else step.argument.partition(".")[0]
    return sys.modules.get(name, UNKNOWN) if level == 0 else UNKNOWN


def _put_back(namespace: dict[str, object], name: str) -> None:
    if type(item := namespace.get(name)) is CallProxy:
        namespace[name] = item.__wrapped__
