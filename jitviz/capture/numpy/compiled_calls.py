"""Real arguments for a library's compiled functions, whose calls no hook can look into.

Where the user's code loads one only to call it, as in `timedelta(seconds=x)`, it gets a go-between.
"""

from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from jitviz.capture.bytecode import Step, flow_of, is_users_frame, running_step
from jitviz.capture.call_hook import HOOK
from jitviz.capture.libraries import opaque_compiled_name
from jitviz.capture.numpy.handover import Handover
from jitviz.capture.operands import UNKNOWN, attribute_of, resolve
from jitviz.capture.patches import Cleanup, intercepting_class, set_class

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


class GoBetween:
    __slots__ = ("__wrapped__",)

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__wrapped__, name)
        return GoBetween(member) if opaque_compiled_name(member) else member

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
    def __init__(self, undo: Cleanup) -> None:
        self._undo = undo
        self._settled: set[tuple[int, str]] = set()  # by the id of a module or a namespace

    def prepare(self, frame: FrameType) -> None:
        """Call before each piece of the user's code first runs."""
        namespace = frame.f_globals

        def variable(load: Step) -> Any:
            found = namespace.get(load.argument, UNKNOWN) if load.op in _GLOBAL_LOADS else UNKNOWN
            return found.__wrapped__ if type(found) is GoBetween else found

        for step in flow_of(frame.f_code).steps:
            if step.op in _GLOBAL_LOADS:
                self._prepare_global(namespace, step, variable(step))
            elif step.op == "LOAD_ATTR":
                module = resolve(step.operands[0], variable)
                if issubclass(type(module), ModuleType):
                    self._prepare_member(module, step)

    def _prepare_global(self, namespace: dict[str, Any], load: Step, item: Any) -> None:
        name, key = load.argument, (id(namespace), load.argument)
        if not _is_only_called(load, item):
            self._settled.add(key)  # some code looks at the object itself
            _put_back(namespace, name)
        elif key not in self._settled:
            self._settled.add(key)
            self._undo.callback(_put_back, namespace, name)
            namespace[name] = GoBetween(item)

    def _prepare_member(self, module: ModuleType, load: Step) -> None:
        name, key = load.argument, (id(module), load.argument)
        if key not in self._settled and _is_only_called(load, attribute_of(module, name)):
            self._settled.add(key)
            members = {name: GoBetween(getattr(module, name))}
            set_class(self._undo, module, intercepting_class(module, members, _applies))


def _is_only_called(load: Step, item: Any) -> bool:
    """Whether `item` is a compiled function that is only called, or a class whose methods are."""
    if opaque_compiled_name(item) is None:
        return False
    uses_methods = all(user.op == "LOAD_ATTR" and user.is_only_called for user in load.users)
    return load.is_only_called or (uses_methods and bool(load.users))


def _applies(frame: FrameType, name: str, item: Callable[..., Any]) -> bool:
    step = running_step(frame) if is_users_frame(frame) else None
    return step is not None and step.argument == name and _is_only_called(step, item)


def _put_back(namespace: dict[str, Any], name: str) -> None:
    if type(namespace.get(name)) is GoBetween:
        namespace[name] = namespace[name].__wrapped__
