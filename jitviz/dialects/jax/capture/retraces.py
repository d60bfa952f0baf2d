"""Hearing that JAX traces a jitted function, and working out why it had to do so again."""

import inspect
import reprlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax

from jitviz.capture.frames import outwards
from jitviz.capture.interface import Retrace
from jitviz.capture.patches import Cleanup, SharedPatch, discard, set_attribute
from jitviz.dialects.jax import names, private
from jitviz.dialects.jax.private import Signature
from jitviz.ir import Frame, Origin
from jitviz.ir.files import origin_of, source_file
from jitviz.ir.timed import path_of

NEW_FUNCTION, STATIC = "new function", "static argument"
_MOST_TOLD = 3


class _Change(NamedTuple):
    cause: str
    text: str


class _Listener(NamedTuple):
    report: Callable[[Retrace], None]
    seen: set[Hashable]  # each function's definition, with the line that called it


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[_Listener] = []
        self.depth = 0  # of the jitted functions that are being traced


_THREAD = _Thread()


def listen(report: Callable[[Retrace], None], cleanup: Cleanup) -> None:
    listener = _Listener(report, set())
    _patch.use(cleanup)
    cleanup.callback(discard, _THREAD.listeners, listener)
    _THREAD.listeners.append(listener)


@SharedPatch
def _patch(undo: Cleanup) -> None:
    owner, name = private.JIT_TRACER
    original = getattr(owner, name)

    def trace(function: Any, info: Any, mesh: Any, described: Any, *args: Any) -> Any:
        is_heard = bool(_THREAD.listeners) and _is_programs(function, described)
        earlier, depth = private.signatures_of(function) if is_heard else [], _THREAD.depth
        try:
            _THREAD.depth += 1
            result = original(function, info, mesh, described, *args)
        finally:
            _THREAD.depth = depth
        if is_heard and len(now := private.signatures_of(function)) > len(earlier):
            known = {id(item.types) for item in earlier}
            new = next(
                item for item in reversed(now) if id(item.types) not in known or not item.types
            )
            parameters = list(info.fun_signature.parameters) if info.fun_signature else []
            _report(function, described, [_changes(old, new, parameters) for old in earlier])
        return result

    set_attribute(undo, owner, name, trace)


def _is_programs(function: Any, described: Any) -> bool:
    """As opposed to JAX's own functions, and a package's helpers inside the program's."""
    if private.runs_one_primitive(function):
        return function.__name__ in names.FLOWS and not _THREAD.depth
    origin = origin_of(described.func_filename) if described.func_filename else Origin.PACKAGE
    is_outermost = not _THREAD.depth and (origin is Origin.PACKAGE or _is_composed(function))
    return origin is Origin.USER or is_outermost


def _is_composed(function: Any) -> bool:
    """Whether the program has jitted a function of JAX's, as in `jit(vmap(jnp.dot))`."""
    code = getattr(function, "__code__", None)
    is_transformed = code is not None and code.co_filename == jax.grad.__code__.co_filename
    is_public = vars(jax.numpy).get(getattr(function, "__name__", "")) is function
    return is_transformed or is_public or isinstance(function, partial | private.JITTED)


def _report(function: Any, described: Any, candidates: list[list[_Change]]) -> None:
    caller, path, name = _caller(), described.func_filename, described.func_name
    site = caller
    if path and origin_of(path) is Origin.USER:
        site = Frame(source_file(path), described.func_lineno or 0, name)
    if site is None:
        return
    code = getattr(inspect.unwrap(function), "__code__", None)  # a line may have two lambdas
    key = described.func_src_info, code, caller and (caller.file, caller.line)
    changes = min(reversed(candidates), key=_distance, default=[])
    for report, seen in _THREAD.listeners:
        found = changes
        if not candidates and key in seen:
            found = [_new_function(function, name)]
        seen.add(key)
        more = f"; and {len(found) - _MOST_TOLD} more" * (len(found) > _MOST_TOLD)
        reason = "; ".join(change.text for change in found[:_MOST_TOLD]) + more
        elsewhere = caller if caller and caller[:2] != site[:2] else None
        report(Retrace(name, found[0].cause if found else "", reason, site, elsewhere))


def _distance(changes: list[_Change]) -> tuple[int, bool]:
    """No change is smaller than that of a weak type."""
    return len(changes), changes[0].cause != "weak type"


def _new_function(function: Any, name: str) -> _Change:
    if private.runs_one_primitive(function):
        what = f"outside jit, {name} was given a new function object or other types"
        return _Change(NEW_FUNCTION, f"{what}: jit the code around it")
    return _Change(NEW_FUNCTION, f"{name} is a new function object: jit it once, outside the loop")


def _caller() -> Frame | None:
    """The innermost line of the user's, or else of a package's."""
    frames = [(origin_of(frame.f_code.co_filename), frame) for frame in outwards(sys._getframe())]
    origin, frame = min(frames, key=lambda pair: pair[0])
    if origin is Origin.FRAMEWORK:
        return None
    return Frame(source_file(path_of(frame.f_code)), frame.f_lineno, frame.f_code.co_name)


def _changes(old: Signature, new: Signature, parameters: list[str]) -> list[_Change]:
    found: list[_Change] = []
    with suppress(Exception):  # a static argument's `==` and `repr` are the user's code
        found += _tree_changes(old.tree, new.tree, parameters)
    if len(old.types) == len(new.types):
        labels = new.names or [f"input {at}" for at in range(len(new.types))]
        for label, was, now in zip(labels, old.types, new.types, strict=False):
            found += _type_changes(label, was, now)
    if old.settings != new.settings:
        found.append(_Change("setting", "a setting of JAX's, such as jax_enable_x64, has changed"))
    return found or [_Change("unknown", "JAX's cache shows no difference")]


def _type_changes(label: str, was: Any, now: Any) -> Iterator[_Change]:
    aspects = {"shape": "shape", "dtype": "dtype", "weak_type": "weak type", "sharding": "sharding"}
    for attribute, cause in aspects.items() if was != now else ():
        before, after = getattr(was, attribute, None), getattr(now, attribute, None)
        follows = {"weak_type": "dtype", "sharding": "shape"}.get(attribute)  # and so is no news
        is_own = not follows or getattr(was, follows, None) == getattr(now, follows, None)
        if before != after and is_own:
            text = f"the {cause} of {label} was {before}, and is {after} now"
            if attribute == "weak_type":
                kinds = ("an array with a dtype", "a weak type, as of a Python number")
                text = f"{label} was {kinds[bool(before)]}, and is {kinds[bool(after)]} now"
                text = f"the weak type changed: {text}"
            yield _Change(cause, text)


def _tree_changes(old: Any, new: Any, parameters: list[str]) -> Iterator[_Change]:
    (old_args, old_kwargs), (args, kwargs) = old.children(), new.children()
    keywords = kwargs.node_data()[1]
    was_given, is_given = (_by_name(tree, parameters) for tree in (old, new))
    odd = {name: (was_given | is_given)[name] for name in was_given.keys() ^ is_given.keys()}
    if odd and all(
        tree.node_data() and private.static_value(tree.node_data()) for tree in odd.values()
    ):
        for name in sorted(odd):
            how = "left out, and is given" if name in is_given else "given, and is left out"
            yield _Change(STATIC, f"static argument {name} was {how} now")
        return
    if len(old_args.children()) != len(args.children()) or old_kwargs.node_data()[1] != keywords:
        yield _Change(
            "structure", "it is given other arguments, or by keyword in place of position"
        )
        return
    for label, now in is_given.items():
        if was_given[label] != now:
            yield _node_change(label, was_given[label], now)


def _by_name(tree: Any, parameters: list[str]) -> dict[str, Any]:
    args, kwargs = tree.children()
    labels = [
        *parameters,
        *(f"argument {at}" for at in range(len(parameters), len(args.children()))),
    ]
    keywords = zip(kwargs.node_data()[1], kwargs.children(), strict=True)
    return dict([*zip(labels, args.children(), strict=False), *keywords])


def _node_change(label: str, was: Any, now: Any) -> _Change:
    before, after = was.node_data(), now.node_data()
    if before and after and before[0] is after[0] and len(was.children()) == len(now.children()):
        if statics := private.static_value(after):
            return _static_change(f"static argument {label}", private.static_value(before), statics)
        if before[1] == after[1]:
            pairs = zip(was.children(), now.children(), strict=True)
            return _node_change(label, *next(pair for pair in pairs if pair[0] != pair[1]))
        if not issubclass(before[0], dict):
            what = f"a static field of the {before[0].__name__} in {label}"
            return _static_change(what, before[1], after[1])
    texts = (reprlib.Repr().repr(str(tree).removeprefix("PyTreeDef"))[1:-1] for tree in (was, now))
    return _Change("structure", "the structure of {} was {}, and is {} now".format(label, *texts))


def _static_change(what: str, was: Any, now: Any) -> _Change:
    while type(was) is type(now) and isinstance(was, tuple | list) and len(was) == len(now):
        pairs = zip(was, now, strict=True)
        was, now = next((a, b) for a, b in pairs if type(a) is not type(b) or a != b)
    code = getattr(was, "__code__", None)
    if code is not None and code is getattr(now, "__code__", None):
        return _Change(NEW_FUNCTION, f"{what} holds a new function object, {now.__name__}")
    before, after = reprlib.repr(was), reprlib.repr(now)
    if before == after or inspect.getattr_static(now, "__eq__") is vars(object)["__eq__"]:
        return _Change(STATIC, f"{what} is a new {type(now).__name__}, which equals no earlier one")
    return _Change(STATIC, f"{what} was {before}, and is {after} now")
