"""For which sizes one symbolic run of the code holds.

A run at sizes of 2 or more gives the graph. Much code asks whether a size is 1 and then does the
same, so each such case is recorded too, and is allowed if it gives that graph again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from math import prod

from jitviz.capture.symbolic import (
    Assumption,
    Request,
    Shapes,
    SymbolicCapture,
    SymbolicFailure,
    capture_class,
    record_symbolically,
)
from jitviz.errors import ReplayError, refusing_node
from jitviz.ir import Frame, Kind, Node, Origin, Stack
from jitviz.ir.files import source_file
from jitviz.lite.formulas import holds, names_in
from jitviz.lite.sizes import Sizes
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.program import in_library
from jitviz.lowering.core.size_search import breaking, changed
from jitviz.lowering.dynamic.calls import TracedCode, resized
from jitviz.lowering.dynamic.equivalence import is_special_case
from jitviz.runtime.interpreter import Interpreter

_WIDENED = 2
_MOST_GROWTH = 256


@dataclass(eq=False)
class Cases:
    """A run, and all that must be true of the sizes for its graph to be right."""

    run: SymbolicCapture
    assumptions: list[Assumption]
    may_be_empty: list[str]

    def first_broken(self, sizes: Sizes) -> Assumption | None:
        return next((item for item in self.assumptions if not holds(item.formula, sizes)), None)


class Explorer:
    def __init__(self, code: TracedCode, inputs: Inputs, shapes: Shapes, sample: Sizes) -> None:
        self._code = code
        self._inputs, self._shapes, self._sample = inputs, shapes, sample
        self._runs: dict[object, SymbolicCapture | SymbolicFailure] = {}

    def widest(self) -> Cases:
        """The cases that include the sample, with as few of its sizes of 0 or 1 fixed as can be.

        Raises `SymbolicFailure` if the code does not run on symbols even at the sample's sizes.
        """
        sample = self._sample
        small = [name for name, size in sample.items() if size < _WIDENED]
        causes: dict[str, Stack | None] = {}  # why each has to be fixed
        for names in (group for n in range(len(small) + 1) for group in combinations(small, n)):
            fixed = {name: sample[name] for name in names}
            for sizes in self._widenings(fixed):
                run = self._record(sizes, fixed)
                if isinstance(run, SymbolicFailure):
                    stack = stack_of(run)
                else:
                    cases = self._cases(run, with_zeros=True)
                    broken: Assumption | Node | None = cases.first_broken(sample)
                    broken = broken or (self._refusing_guard(run) if sizes != sample else None)
                    empty = {name for name in small if not sample[name]}
                    if not broken and empty <= {*cases.may_be_empty, *fixed}:
                        return _with_fixed(cases, causes)
                    stack = broken.stack if broken else None
                causes |= {name: stack for name in small if name not in fixed}
        assert isinstance(run, SymbolicFailure)
        raise run

    def is_enforced(self, item: Assumption, cases: Cases) -> bool:
        """Whether an op fails by itself where this is false, so that no file could be wrong."""
        sizes = dict(cases.run.sizes)
        if not item.is_in_op or _fixes_a_size(item.formula, sizes):
            return False
        if item.is_required:
            return True
        earlier = [other.formula for other in cases.assumptions[: cases.assumptions.index(item)]]
        earlier += [f"{name} == {size}" for name, size in cases.run.fixed.items()]
        if (outside := breaking(item.formula, sizes, earlier)) is None:
            return True
        ones = {name: size for name, size in outside.items() if size < _WIDENED}
        run = self._record(outside, ones) if _is_modest(outside, sizes) else None
        return isinstance(run, SymbolicFailure) and run.is_in_op

    def _refusing_guard(self, run: SymbolicCapture) -> Node | None:
        """Python may have read a number, such as a count, that a wider sample changes."""
        graph = run.graph
        if not any(node.kind is Kind.GUARD for node in graph):
            return None
        arrays = {node.outputs[0]: graph.arrays[node.id] for node in graph.parameters}
        for node, data in zip(graph.inputs, self._inputs, strict=True):
            arrays[node.outputs[0]] = in_library(node.outputs[0], data.copy())
        try:
            Interpreter(graph).run(arrays)
        except ReplayError as error:
            return graph.nodes[refusing_node(error) or 0]
        return None

    def _widenings(self, fixed: Sizes) -> Iterator[Sizes]:
        """First those that keep a size the sum of two others, as a mask's is after a cache."""
        sample = self._sample
        plain = {name: max(size, _WIDENED) for name, size in sample.items()} | fixed
        options = [
            plain | {total: plain[first] + plain[second]}
            for total, first, second in permutations(sample, 3)
            if sample[total] == sample[first] + sample[second]
            if plain[total] == sample[total] and total not in fixed
        ]
        distinct = {tuple(option.values()): option for option in [*options, plain]}
        return (option for option in distinct.values() if option == plain or plain != sample)

    def _record(self, sizes: Sizes, fixed: Sizes) -> SymbolicCapture | SymbolicFailure:
        code, key = self._code, (*sizes.values(), frozenset(fixed))
        if key not in self._runs:
            call = code.call_with(resized(self._inputs, self._shapes, sizes))
            request = Request(code.graph, self._shapes, sizes, fixed)
            try:
                with capture_class(code.dialect).passing_for_plain():
                    run = record_symbolically(code.function, call, code.dialect, request)
                self._runs[key] = run
            except SymbolicFailure as failure:
                self._runs[key] = failure
        return self._runs[key]

    def _special_case(self, run: SymbolicCapture, name: str, size: int) -> Cases | None:
        """The cases where `name` is `size`, if the code then runs the same ops."""
        formulas = [item.formula for item in run.assumptions]
        sizes = changed(dict(run.sizes), {name: size}, formulas, run.fixed)
        special = self._record(sizes, {**run.fixed, name: size})
        if isinstance(special, SymbolicFailure) or not is_special_case(special, run):
            return None
        return self._cases(special)

    def _cases(self, run: SymbolicCapture, *, with_zeros: bool = False) -> Cases:
        found = _distinct(run.assumptions)
        asked = [n for item in found if item.excludes_only_ones for n in names_in(item.formula)]
        tried = [(name, 1) for name in dict.fromkeys(asked)]
        tried += [(name, 0) for name in self._joined(run)] if with_zeros else []
        special = {case: made for case in tried if (made := self._special_case(run, *case))}
        kept: list[Assumption] = []
        for item in found:
            names = names_in(item.formula)
            if item.excludes_only_ones and all((name, 1) in special for name in names):
                continue
            exceptions = [
                f"{name} == {size}"
                for (name, size), made in special.items()
                if name in names and not holds(item.formula, made.run.sizes)
            ]
            kept.append(replace(item, formula=" or ".join([item.formula, *exceptions])))
        strict = [item.formula for item in kept if item in found]
        for (name, size), made in special.items():
            covered = {run.given(formula, {name: size}) for formula in strict}
            kept += [
                replace(item, formula=f"{name} != {size} or {item.formula}")
                for item in made.assumptions
                if item.formula not in covered
            ]
        empty = [name for name, size in special if not size]
        for first, second in combinations(empty, 2):
            formula, root = f"{first} + {second} > 0", run.graph.root
            kept.append(Assumption(formula, len(run.graph), root, None, True, True, False))
        return Cases(run, kept, empty)

    def _joined(self, run: SymbolicCapture) -> list[str]:
        """The sizes that may be 0 and leave something to compute, as a cache's may."""
        shapes = (value.type.shape or () for node in run.graph for value in node.outputs)
        sums = {size for shape in shapes for size in shape if type(size) is str and " + " in size}
        terms = {term for formula in sums for term in formula.split(" + ")}
        free = [name for name in run.sizes if name not in run.fixed]
        return [name for name in free if name in terms or not self._sample[name]]


def _distinct(assumptions: list[Assumption]) -> list[Assumption]:
    """The first of each formula. If the program asks it too, that counts."""
    found: dict[str, Assumption] = {}
    for item in assumptions:
        first = found.setdefault(item.formula, item)
        if first.is_in_op and not first.is_required and not item.is_in_op:
            found[item.formula] = item
    return list(found.values())


def _with_fixed(cases: Cases, causes: dict[str, Stack | None]) -> Cases:
    run = cases.run
    fixing = [
        Assumption(f"{name} == {size}", 0, run.graph.root, causes[name], False, False, False)
        for name, size in run.fixed.items()
    ]
    empty = [name for name, size in run.fixed.items() if not size]
    return Cases(run, fixing + cases.assumptions, empty + cases.may_be_empty)


def _fixes_a_size(formula: str, sizes: Sizes) -> bool:
    """Whether it has a size, or a product of sizes, be one number."""
    if re.fullmatch(r"[\w *+-]+ == \d+", formula):
        return True
    name, *others = names_in(formula)
    unlike = [f"{name} != {sizes[name]}"]
    return not others and breaking(f"not ({formula})", sizes, unlike) is None


def _is_modest(sizes: Sizes, example: Sizes) -> bool:
    """Whether inputs of these sizes are quick to make."""
    return prod(sizes.values()) <= _MOST_GROWTH * prod(max(size, 1) for size in example.values())


def stack_of(failure: SymbolicFailure) -> Stack | None:
    """Where the traced code raised."""
    stack, entry = None, failure.__cause__ and failure.__cause__.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        source = source_file(code.co_filename)
        if source.origin is not Origin.FRAMEWORK and "/sympy/" not in source.path:
            stack = Stack(Frame(source, entry.tb_lineno, code.co_name), stack)
        entry = entry.tb_next
    return stack
