"""Having PyTorch's symbolic numbers pass for plain ones in all of the program, packages included.

Code that tells the two apart goes a way that no real call goes, and asks nothing of the sizes that
the real way depends on. So no condition would show it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType, GenericAlias
from typing import Any

import torch

from jitviz.capture import call_hook
from jitviz.capture.bytecode import is_users_code, running_step
from jitviz.capture.frames import outwards
from jitviz.capture.libraries import package_of
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch.capture.symbolic.builtins import BUILTINS
from jitviz.dialects.torch.capture.symbolic.sizes import KINDS
from jitviz.dialects.torch.private import symbolic
from jitviz.errors import LoweringError

_IS_RUNNING = ContextVar("is_running", default=False)  # another thread's symbols are not ours
_WORKING_ON_SYMBOLS = frozenset({"torch", "sympy", "mpmath", "jitviz"})
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "rand", "ror")


class _LikeType(type):
    """Only `_Type` itself is special: a class made from it is an ordinary metaclass."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        if len(args) == 3:
            module = {"__module__": sys._getframe(1).f_globals.get("__name__")}
            args = (*args[:2], module | args[2])
        found = type(*args, **kwargs)
        return next((plain for kind, plain in _PLAIN if found is kind), found)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, type) if cls is _Type else super().__instancecheck__(item)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type) if cls is _Type else super().__subclasscheck__(kind)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is _Type and other is type)

    def __hash__(cls) -> int:
        return hash(type) if cls is _Type else object.__hash__(cls)

    def __getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(type, item)


_Type = _LikeType("type", (type,), {"__module__": "builtins"})
_PLAIN = (*KINDS.items(), (symbolic.FakeTensor, torch.Tensor), (type, _Type))
_IN_PACKAGES = {"isinstance": BUILTINS["isinstance"], "type": _Type}
_IN_USERS_CODE = {**BUILTINS, **_IN_PACKAGES}


@contextmanager
def passing_for_plain() -> Iterator[None]:
    """Around a symbolic run. Each module gets our built-ins as its code is called."""
    with closing(Cleanup()) as cleanup:
        heard: dict[int, CodeType] = {}

        def hear(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and id(code := frame.f_code) not in heard:
                heard[id(code)] = code
                _shadow_builtins(frame, cleanup)

        cleanup.callback(_IS_RUNNING.set, _IS_RUNNING.get())
        _IS_RUNNING.set(True)
        _disguise.use(cleanup)
        if outer := call_hook.HOOK.listener:
            cleanup.callback(call_hook.listen, outer)
        cleanup.callback(call_hook.stop_listening)
        call_hook.stop_listening()
        if not call_hook.listen(hear):
            raise LoweringError(
                "lowering for any size has to hear of Python's calls, and cannot while a profiler "
                "and a debugger or coverage tool both run. Switch one off."
            )
        with _UnheardOps():
            yield


class _UnheardOps(torch.overrides.TorchFunctionMode):
    """Working out an op's shapes is most of a run, and takes four times as long with the hook."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_unheard(op, args, kwargs or {})


@call_hook.unheard
def _call_unheard(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _shadow_builtins(frame: FrameType, cleanup: Cleanup) -> None:
    namespace, code = frame.f_globals, frame.f_code
    if package_of(namespace) in _WORKING_ON_SYMBOLS or _is_standard(frame):
        return
    if code.co_name == "<module>":  # what an import defines would keep ours
        return
    stand_ins: Mapping[str, object] = _IN_USERS_CODE if is_users_code(code) else _IN_PACKAGES
    for name in stand_ins.keys() & code.co_names:
        if name not in namespace:
            cleanup.callback(_remove, namespace, name, stand_ins[name])
            namespace[name] = stand_ins[name]


def _remove(namespace: dict[str, object], name: str, stand_in: object) -> None:
    if namespace.get(name) is stand_in:
        del namespace[name]


@SharedPatch
def _disguise(undo: Cleanup) -> None:
    for cls in KINDS:
        set_attribute(undo, cls, "__getattribute__", _attribute)
        for name in (f"__{test}__" for test in _TESTS):
            if name in vars(cls):
                set_attribute(undo, cls, name, _settling(vars(cls)[name]))


def _attribute(number: Any, name: str) -> Any:
    """`match`, `singledispatch` and abstract classes such as `Integral` go by `__class__`."""
    if name == "__class__" and _is_program(sys._getframe(1)):
        return KINDS[type(number)]
    return object.__getattribute__(number, name)


def _settling(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """No symbol `is True`, so the program gets a real bool unless it only computes with it."""

    def method(number: Any, other: Any) -> Any:
        answer, frame = test(number, other), sys._getframe(1)
        if type(answer) is not torch.SymBool or not _is_program(frame):
            return answer
        step = running_step(frame)
        is_operand = step and step.users and all(user.op == "BINARY_OP" for user in step.users)
        is_of_inputs = answer.node.hint is not None  # and not of sizes that depend on the data
        return bool(answer) if is_of_inputs and not is_operand else answer

    return method


def _is_program(frame: FrameType) -> bool:
    """Whether this is the code that a symbolic run runs, or the standard library on its behalf."""
    callers = (f for f in outwards(frame) if not _is_standard(f))
    package = package_of(next(callers, frame).f_globals)
    return _IS_RUNNING.get() and package not in _WORKING_ON_SYMBOLS


def _is_standard(frame: FrameType) -> bool:
    is_named_so = package_of(frame.f_globals) in sys.stdlib_module_names
    return is_named_so and not is_users_code(frame.f_code)
