"""Checking a graph with dynamic axes against its code, and its translation, at other sizes."""

import warnings
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from jitviz.capture.sample import Args
from jitviz.dialects import dialect_of
from jitviz.errors import BackendError, JitvizError, LoweringError, ReplayError
from jitviz.ir.tree import child_path
from jitviz.lite.manifest import Condition
from jitviz.lite.sizes import Sizes
from jitviz.lowering.core.accuracy import distance
from jitviz.lowering.core.backend import Executable, Inputs, Untranslatable
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.program import Program
from jitviz.lowering.core.size_search import changed, meet, moved
from jitviz.lowering.dynamic.calls import resized
from jitviz.lowering.dynamic.general import General
from jitviz.lowering.interpreter.backend import Interpreted
from jitviz.lowering.precision.verification import SourceFailed, verify
from jitviz.runtime.state import objects

_CLOSE = 1e-4  # a whole run that is further off is looked at a kernel at a time
_SAME = {"float16": 2e-2, "bfloat16": 1e-1}  # how far two ways to one result may part
_SAME_IN_FP32 = 1e-3
_TRANSLATION = "The translation of this op holds only then:"
_CODE = "The code computes something else at other sizes."


class Prober:
    """A fault at a size of 0 or 1 rules that size out. Any other stops the lowering."""

    def __init__(self, source: FrozenMethod, general: General, inputs: Inputs) -> None:
        assert source.program.limits is not None
        self._source, self._general, self._inputs = source, general, inputs
        self._program, self._limits = source.program, source.program.limits
        self._shapes = [node.outputs[0].type.shape or () for node in source.graph.inputs]
        self._sample = source.sizes_of(inputs)

    def check_sample(self) -> None:
        self._check_sample_is_allowed()
        with warnings.catch_warnings(action="ignore"):
            if self._general.traced and (fault := self._parting(self._inputs, is_sample=True)):
                raise self._refusal(self._sample, fault)

    def check_other_sizes(self, executable: Executable | None) -> str | None:
        """`executable` is in fp32, if there is a translation. Returns why it could not look."""
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            other = moved(self._sample, self._formulas())
            failure = self._probe(other, executable, {}) if other != self._sample else None
            for sizes, small in self._small_cases(other):
                self._probe(sizes, executable, small)
        self._check_sample_is_allowed()
        return failure and f"the source fails where {_words(other)} ({failure})"

    def _formulas(self) -> list[str]:
        return [item.formula for item in self._limits.conditions]

    def _check_sample_is_allowed(self) -> None:
        try:
            self._source.check_sizes(self._sample)
        except ReplayError as error:
            name = self._source.graph.name
            raise LoweringError(f"{name} cannot be lowered for any size: {error}") from None

    def _small_cases(self, sizes: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
        """Each size at 1, all at 1, and each at 0, as far as those are allowed by then."""
        ones: Sizes = {}
        for name in sizes:
            if meet(option := changed(sizes, {name: 1}, self._formulas()), self._formulas()):
                yield option, {name: 1}
        for name in sizes:
            if meet(changed(sizes, ones | {name: 1}, self._formulas()), self._formulas()):
                ones[name] = 1
        if len(ones) > 1:
            yield changed(sizes, ones, self._formulas()), ones
        for name in list(self._limits.may_be_empty):
            if meet(option := changed(sizes, {name: 0}, self._formulas()), self._formulas()):
                yield option, {name: 0}

    def _probe(self, sizes: Sizes, executable: Executable | None, small: Sizes) -> str | None:
        """Returns how the source itself failed, if it did."""
        inputs, handle = resized(self._inputs, self._shapes, sizes), self._source.first
        if self._general.code and (fault := self._parting(inputs, is_sample=False)):
            if not small:
                raise self._refusal(sizes, fault)
            self._rule_out(small, handle, _CODE)
            return None
        try:
            if executable:
                _check_translation(self._program, executable, inputs)
        except SourceFailed as error:
            if small and (0 in small.values() or not error.__cause__):
                self._rule_out(small, handle, "The program does not run at other sizes.")
            return str(error)
        except Untranslatable as error:
            if not small:
                reasons = [(node, f"where {_words(sizes)}, {why}") for node, why in error.reasons]
                raise Untranslatable(reasons) from error
            self._rule_out(small, self._program.handle_of(error.reasons[0][0]), _TRANSLATION)
        return None

    def _rule_out(self, small: Sizes, handle: int, cause: str) -> None:
        if 0 in small.values():
            self._limits.may_be_empty.remove(*small)
        else:
            formula = " or ".join(f"{name} != 1" for name in small)
            self._limits.conditions.append(Condition(formula, handle, cause))

    def _refusal(self, sizes: Sizes, fault: str) -> LoweringError:
        return LoweringError(
            f"{self._source.graph.name} cannot be lowered for any size: where {_words(sizes)}, "
            f"the code does not compute what it does on symbolic sizes: {fault}. It may depend on "
            "a mode, such as autocast or torch.compiler.is_exporting(), or on a tensor's class."
        )

    def _parting(self, inputs: Inputs, *, is_sample: bool) -> str | None:
        """How the graph's result differs from the trace's on its sample, or from the code's."""
        code, traced = self._general.code, self._general.traced
        assert code is not None
        assert traced is not None
        call = code.call_with([array.copy() for array in inputs])
        try:
            with code.on_real_arrays(call):
                wanted = (traced if is_sample else code.function)(*call.args, **call.kwargs)
        except Exception:  # repeated data need not be valid, and a replay may want other strides
            return self._parting(inputs, is_sample=False) if is_sample else None
        own = code.call_with([array.copy() for array in inputs])
        try:
            given, finish = self._source.bind(own.args, own.kwargs)
            outputs = Interpreted(self._program).run(given)
        except JitvizError as error:
            return str(error).partition("\n")[0].rstrip(".")
        with suppress(ReplayError):  # a guard refuses this data
            return _difference((finish(outputs), _given(own)), (wanted, _given(call)))
        return None


def _check_translation(program: Program, executable: Executable, inputs: Inputs) -> None:
    try:
        wanted = Interpreted(program).run(inputs)
    except JitvizError as error:
        raise SourceFailed(str(error).partition("\n")[0]) from error.__cause__
    try:
        pairs = list(zip(executable.run(inputs), wanted, strict=True))
    except BackendError as error:
        reason = f"its translation does not run: {str(error).splitlines()[0]}"
        nodes = [node for node in program.graph if program.handle_of(node) in error.handles]
        raise Untranslatable([((nodes or program.graph.nodes)[-1], reason)]) from error
    if not all(a.shape == b.shape and distance(a, b).error <= _CLOSE for a, b in pairs):
        verify(program, executable, inputs)


def _given(call: Args) -> dict[object, object]:
    return dict([*enumerate(call.args), *call.kwargs.items()])


def _difference(found: tuple[object, ...], wanted: tuple[object, ...]) -> str | None:
    """Each is a result, and the arguments after the call."""
    for title, *pair in zip(("the result", "arguments"), found, wanted, strict=True):
        ours, theirs = (dict(_leaves(item, title, set())) for item in pair)
        for path in theirs | ours:
            if path not in ours or path not in theirs:
                return f"only one has {path}"
            (kind, a), (other_kind, b) = ours[path], theirs[path]
            if kind != other_kind or a.shape != b.shape:
                return f"{path} is {other_kind}{list(b.shape)}, and not {kind}{list(a.shape)}"
            if not (error := distance(a, b).error) <= _SAME.get(kind, _SAME_IN_FP32):
                return f"{path} is off by {error:.2g}"
    return None


def _leaves(
    item: object, path: str, seen: set[int]
) -> Iterator[tuple[str, tuple[str, np.ndarray]]]:
    if dialect := dialect_of(item):
        yield path, (dialect.type_of(item).dtype, dialect.to_numpy(item))
    elif type(item) in (bool, int, float):
        yield path, (type(item).__name__, np.array(item, float))
    elif id(item) not in seen and not objects.is_module(item):
        for key, child in (objects.children_of(item) or {}).items():
            yield from _leaves(child, child_path(path, key), seen | {id(item)})


def _words(sizes: Sizes) -> str:
    return " and ".join(f"{name} is {size}" for name, size in sizes.items())
