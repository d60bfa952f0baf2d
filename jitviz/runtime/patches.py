"""Patches: arrays that take the place of a graph's values while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from jitviz.dialects import Dialect, dialect_named, dialect_of, plain
from jitviz.errors import PatchError
from jitviz.ir import Array, ArrayType, Form, Graph, Node, Stack, Value
from jitviz.ir.nesting import Rounds
from jitviz.runtime.interpreter import Arrays, BodyRun, Evaluate, Hooks, Step

# Each kind of number converts to those after it with no more than rounding.
_NUMBER_KINDS = ("bool", "int", "float", "complex")


@dataclass(frozen=True, eq=False)
class Patch:
    """Once the node `at` has run, `change` gives what later nodes read for `values`.

    As with a forward hook, a new array has memory of its own, so the value's aliases keep the old
    data. Those `in_place` are written to the old memory instead.
    """

    name: str
    stack: Stack | None
    values: tuple[Value, ...]
    at: int
    change: Callable[[list[Array]], Sequence[Array]]
    in_place: frozenset[Value] = frozenset()
    applied: Callable[[Patch, Arrays], None] | None = None  # is told, just after
    inside: tuple[InnerPatch, ...] = ()  # what applies in the bodies of the node `at`

    def apply(self, arrays: Arrays) -> None:
        """A run of a part of the graph may have no use for the values, and not hold them."""
        if not all(value in arrays for value in self.values):
            return
        olds = [arrays[value] for value in self.values]
        for value, old, new in zip(self.values, olds, self.change(olds), strict=True):
            if value.type.form is not Form.GENERATOR and new is not old:
                arrays[value] = self._placed(value, old, new)
        if self.applied:
            self.applied(self, arrays)

    def refusal(self, reason: str) -> PatchError:
        return PatchError(f"cannot patch {self.name}: {reason}.\n{self.stack or ''}".rstrip())

    def _placed(self, value: Value, old: Array, new: object) -> Array:
        dialect = dialect_named(value.type.library)
        wanted = dialect.type_of(old)
        fitted = self._fitted(new, dialect, wanted)
        if wanted.form is not Form.ARRAY:
            return own_copy(fitted)
        if dialect.is_immutable:
            is_alike = dialect.type_of(fitted) == wanted
            return fitted if is_alike else dialect.from_numpy(dialect.escape(fitted), wanted)
        # Later views were chosen for the order of the old one's axes in memory.
        placed = old if value in self.in_place else own_copy(old)
        try:
            dialect.assign(placed, fitted)
        except (RuntimeError, ValueError) as error:
            raise self.refusal(f"the memory that it shares cannot be written ({error})") from error
        return placed

    def _fitted(self, new: object, dialect: Dialect, wanted: ArrayType) -> Array:
        """`new` in the value's library, if it has its shape and converts to its dtype."""
        source = dialect_of(new)
        if source is None:
            raise self.refusal(f"its replacement is a {type(new).__name__}, not an array")
        found = source.type_of(new)
        if found == wanted:
            return new
        is_numeric = _rank_of(found) is not None and _rank_of(wanted) is not None
        is_dense = Form.IRREGULAR not in (found.form, wanted.form)
        if found.shape != wanted.shape or not is_numeric or not is_dense:
            aspect = "shape" if found.shape != wanted.shape else "type"
            raise self.refusal(f"it is {wanted}, and its replacement has another {aspect}: {found}")
        if (_rank_of(found) or 0) > (_rank_of(wanted) or 0):
            raise self.refusal(f"its dtype is {wanted.dtype}, which cannot hold {found.dtype}")
        is_whole = "int" in wanted.dtype
        is_alike = found.library == wanted.library and found.form is wanted.form is Form.ARRAY
        if is_alike and not is_whole:
            return new  # assigning converts it
        data = source.escape(new)
        fitted = dialect.from_numpy(np.array(data, order="C"), wanted)
        if is_whole and not np.array_equal(dialect.to_numpy(fitted), data):
            raise self.refusal(f"its dtype is {wanted.dtype}, which cannot hold these numbers")
        return fitted


@dataclass(frozen=True, eq=False)
class InnerPatch:
    """A patch of a body's value, in every round or `only` in one."""

    body: Graph
    patch: Patch
    only: Rounds | None = None
    # Of a trace's own run, in which a function is called once: what it gave in each round.
    given: dict[Rounds, Patch] | None = None

    def of(self, run: BodyRun) -> Patch | None:
        if run.body is not self.body or self.only not in (None, run.rounds):
            return None
        if (given := self.given) is None:
            return self.patch

        def note(_: Patch, arrays: Arrays) -> None:
            given[run.rounds] = settled(self.patch, arrays)

        return given.get(run.rounds) or replace(self.patch, applied=note)


@dataclass(eq=False)
class PatchSet:
    """The patches of a run. Those at one node apply in order."""

    patches: Sequence[Patch] = ()
    # Outputs of patched draws that cannot be drawn again.
    drawn: Arrays = field(default_factory=dict)

    @property
    def rewritten(self) -> set[Value]:
        """The buffers that patches write to."""
        return {value.buffer for patch in self.patches for value in patch.in_place}

    def companions(self, last: int) -> dict[int, list[int]]:
        """For a node, the others up to `last` that must run if it does, for patches to apply."""
        found: dict[int, list[int]] = {}
        for patch in self.patches:
            for value in patch.values if patch.at <= last else ():
                source = value.buffer if value in patch.in_place else value
                found.setdefault(source.node, []).append(patch.at)
        return found

    def hooks(self) -> list[Hooks]:
        around = self._with_kept_draws if self.drawn else None
        inner = [item for patch in self.patches for item in patch.inside]
        return [_hooks(self.patches, inner, around)] if self.patches or around else []

    def _with_kept_draws(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        outputs = step.node.outputs
        if outputs and outputs[0] in self.drawn:
            arrays.update({value: own_copy(self.drawn[value]) for value in outputs})
        else:
            evaluate(step, arrays)


def _hooks(
    patches: Iterable[Patch],
    inner: Sequence[InnerPatch],
    around: Callable[[Step, Arrays, Evaluate], None] | None = None,
) -> Hooks:
    by_node: dict[int, list[Patch]] = {}
    for patch in patches:
        by_node.setdefault(patch.at, []).append(patch)

    def inside(run: BodyRun) -> Hooks:
        return _hooks(filter(None, (item.of(run) for item in inner)), inner)

    return Hooks(around=around, after=partial(_apply_at, by_node), inside=inside if inner else None)


def _apply_at(by_node: dict[int, list[Patch]], node: Node, arrays: Arrays) -> None:
    for patch in by_node.get(node.id, ()):
        patch.apply(arrays)


def constant_change(arrays: Iterable[Array]) -> Callable[[list[Array]], Sequence[Array]]:
    held = list(arrays)
    return lambda _: held


def settled(patch: Patch, arrays: Mapping[Value, Array]) -> Patch:
    """The patch that gives what `patch` has just left in `arrays`, without calling a function."""
    return replace(patch, change=constant_change(own_copy(arrays[item]) for item in patch.values))


def own_copy(array: Array) -> Array:
    """A copy in which no two elements share memory. A running trace sees it made."""
    dialect = dialect_of(array)
    if dialect is None or dialect.is_immutable:
        return array
    if dialect.type_of(array).form is Form.ARRAY:
        return dialect.operator(dialect.copy_op).function(array)
    return array if isinstance(plain(array), np.generic) else dialect.copy(array)


def _rank_of(kind: ArrayType) -> int | None:
    ranks = (rank for rank, name in enumerate(_NUMBER_KINDS) if name in kind.dtype)
    return next(ranks, None)
