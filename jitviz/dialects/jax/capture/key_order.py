"""Which dicts among a call's arguments a replay may be given with their keys in another order.

JAX sorts the keys of each dict that it builds, so a training step gives back another order than it
took. The order is free where the code is known to hand the dict only to JAX, or to index it.
"""

from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import FunctionType
from typing import Any

import jax

from jitviz.capture.bytecode import UNKNOWN, Operand, Step, flow_of, is_users_code, resolve
from jitviz.capture.python_state.usage import Load, uses_of
from jitviz.dialects.jax import private
from jitviz.ir.files import is_users_class
from jitviz.ir.tree import Branch, BranchKind, Tree

_MAPS = (jax.tree.map, jax.tree_util.tree_map)
_FLATTENERS = (*_MAPS, jax.tree.leaves, jax.tree_util.tree_leaves)
_GRADIENTS = (jax.grad, jax.value_and_grad)
_OPEN_LOCALS = {"locals", "vars", "eval", "exec", "f_locals"}
_MOST_CALLS = 8


def loosened(function: Any, arguments: dict[str, Tree]) -> dict[str, Tree]:
    is_jitted = type(function) is private.JITTED
    return {
        name: _unordered(tree) if is_jitted or _ignores_order(function, name, tree) else tree
        for name, tree in arguments.items()
    }


def _unordered(tree: Tree) -> Tree:
    if not isinstance(tree, Branch) or _flattens_itself(tree):
        return tree
    children = {key: _unordered(child) for key, child in tree.children.items()}
    kind = BranchKind.MAPPING if tree.cls is dict else tree.kind
    return replace(tree, kind=kind, children=children)


def _flattens_itself(branch: Branch) -> bool:
    """Whether the user's own code takes it apart for JAX, and so may loop over a dict in it."""
    cls: Any = branch.cls
    has_fields = is_dataclass(cls) or branch.kind is BranchKind.TUPLE
    return is_users_class(cls) and (not has_fields or hasattr(cls, "tree_flatten"))


def _has_dict(tree: Tree) -> bool:
    return isinstance(tree, Branch) and (tree.cls is dict or _has_inner_dict(tree))


def _has_inner_dict(branch: Branch) -> bool:
    return any(map(_has_dict, branch.children.values()))


def _ignores_order(function: Any, name: str, tree: Tree, depth: int = 0) -> bool:
    if type(function) is not FunctionType or depth > _MOST_CALLS:
        return False
    code = function.__code__
    if not is_users_code(code) or name in code.co_cellvars or _OPEN_LOCALS & {*code.co_names}:
        return False
    if name not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return False
    loads = flow_of(code).named("LOAD_FAST", name)
    return all(_Uses(function, depth).are_blind(load, tree) for load in loads)


class _Uses:
    """Those in one function, which is `depth` calls below the traced one."""

    def __init__(self, function: FunctionType, depth: int) -> None:
        self._function, self._depth = function, depth

    def are_blind(self, load: Step, tree: Tree) -> bool:
        if not isinstance(tree, Branch) or not _has_dict(tree):
            return True
        uses = uses_of(Load(self._function.__code__, load))
        return bool(load.users) and all(self._is_blind(*use, tree) for use in uses)

    def _is_blind(self, step: Step, user: Step, tree: Branch) -> bool:
        places = [at for at, operand in enumerate(user.operands) if step in operand]
        if user.op == "BINARY_SUBSCR" and places == [0] and tree.cls in (dict, list, tuple):
            key = resolve(user.operands[-1], lambda _: UNKNOWN)
            if type(key) in (str, int) and key in tree.children:
                return self.are_blind(user, tree.children[key])
            return not _has_inner_dict(tree)
        if user.op == "CALL":
            count = len(user.operands) - len(user.keywords)
            return bool(places) and all(
                0 < at < count and self._takes(user, at - 1, tree) for at in places
            )
        ends = user.users if user.op == "BUILD_TUPLE" else [user]
        return not self._depth and {end.op for end in ends} == {"RETURN_VALUE"}

    def _takes(self, call: Step, at: int, tree: Branch) -> bool:
        """Whether the function that is called is blind to the order in its argument `at`."""
        callee = self._object(call.operands[0])
        if type(callee) is private.JITTED:
            return True
        if any(callee is known for known in _FLATTENERS):
            # A map's later trees are taken apart only as deep as its first.
            return not call.keywords and (at < 2 or not _has_inner_dict(tree))
        if type(callee) is FunctionType and at < callee.__code__.co_argcount:
            name = callee.__code__.co_varnames[at]
            return _ignores_order(callee, name, tree, self._depth + 1)
        return at == 0 and [*map(self._makes_gradient, call.operands[0])] == [True]

    def _makes_gradient(self, step: Step) -> bool:
        """Of the first argument, which JAX then builds anew."""
        if step.op != "CALL" or len(step.operands) - len(step.keywords) != 2:
            return False
        maker = self._object(step.operands[0])
        return "argnums" not in step.keywords and any(maker is known for known in _GRADIENTS)

    def _object(self, operand: Operand) -> Any:
        function, code = self._function, self._function.__code__

        def find(step: Step) -> Any:
            if step.op == "LOAD_DEREF" and step.argument in code.co_freevars:
                cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
                with suppress(ValueError):  # not assigned yet
                    return cells[step.argument].cell_contents
            is_global = step.op == "LOAD_GLOBAL"
            return function.__globals__.get(step.argument, UNKNOWN) if is_global else UNKNOWN

        return resolve(operand, find)
