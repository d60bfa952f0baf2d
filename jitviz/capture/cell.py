"""Recording a notebook cell or a script: a block whose inputs are the variables that it reads."""

import ast
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from types import CodeType, FrameType, FunctionType

from jitviz.capture.block import Tracing, may_hold_arrays
from jitviz.capture.cell_rewrite import offering_arrays, stored_names
from jitviz.capture.interface import Inputs
from jitviz.capture.script import Script
from jitviz.dialects import dialect_of, plain
from jitviz.ir import Array, Form, Kind, Value
from jitviz.ir.tree import Leaf, Tree, tree_values
from jitviz.runtime.state.code import outside_names
from jitviz.runtime.state.objects import holds_data, replace_leaves
from jitviz.traces.trace import Trace

# A trace keeps its inputs alive, so it takes no more than this from libraries.
MAX_TAKEN = 1000
MAX_TAKEN_BYTES = 2**30


class CellTracing(Tracing):
    """Run `source_code` in `namespace` inside this. Its variables are plain arrays afterwards.

    Compiled from `offering_arrays(tree)`, it also gets the arrays that libraries return as inputs.
    """

    def __init__(
        self,
        source_code: str,
        namespace: dict[str, object],
        *,
        name: str = "cell",
        stats: bool = False,
        keep: str | Iterable[str] = (),
        device_time: bool = False,
    ) -> None:
        super().__init__(name, stats, keep, device_time)
        self._namespace = namespace
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._tree = ast.parse(source_code, "<cell>")
        self._code: CodeType = compile(self._tree, "<cell>", "exec", flags, dont_inherit=True)
        self._read: list[str] = []
        self._taken: set[Value] = set()
        self._taken_bytes = 0

    @staticmethod
    def plain(obj: object) -> object:
        """`obj` with real arrays in it, for a value that was taken from the running cell."""
        return replace_leaves(obj, plain, {})

    def _inputs(self) -> Inputs:
        advice = "make it at the cell's top level, or before the cell"
        return Inputs(advice, self._unnamed_input, self._offered)

    def _begin(self, frame: FrameType) -> None:
        session, namespace, graph = self._session, self._namespace, self.trace.graph
        self._read = _variables_read(self._tree, self._code, namespace)
        others = {key: namespace[key] for key in self._read if not may_hold_arrays(namespace[key])}
        self._scan(others)
        arguments, flatten = graph.arguments, session.flattener.argument
        for name in self._read:
            if name in others:
                arguments[name] = Leaf(namespace[name])
            else:
                arguments[name], namespace[name] = flatten(namespace[name], name, self._take)
        # Arrays come first, so that they can be given by position.
        order = sorted(arguments, key=lambda name: not any(tree_values(arguments[name])))
        graph.arguments = {name: arguments[name] for name in order}
        self._before = {name: id(item) for name, item in self._variables().items()}
        session.intercept_names(namespace)

    def _take(self, obj: object, path: str) -> tuple[Tree, object] | None:
        dialect = dialect_of(obj)
        if dialect is None:
            if holds_data(type(obj)):
                return None
            self._scan({path: obj})
            return Leaf(obj), obj
        form = dialect.type_of(obj).form
        if form is Form.SCALAR and not path.isidentifier():
            return Leaf(obj), obj  # a list of losses is no list of inputs
        is_weight = "." in path or form is Form.GENERATOR or type(obj).__name__ == "Parameter"
        return self._session.enter(obj, Kind.CONSTANT if is_weight else Kind.INPUT, path)

    def _offered(self, array: Array, name: str, is_shared: bool) -> Array:
        session = self._session
        if (known := session.recorder.stand_ins.entered.get(id(array))) is not None:
            return known
        if len(self._taken) >= MAX_TAKEN or self._taken_bytes + array.nbytes > MAX_TAKEN_BYTES:
            limits = f"{MAX_TAKEN:,} arrays or {MAX_TAKEN_BYTES >> 30} GiB"
            session.recorder.notice(
                f"Libraries returned more than {limits} to this cell. The rest are constants, "
                "and ops on nothing but those are not recorded. Trace fewer steps to see them."
            )
            return array
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        free = next(name for name in names if name not in session.graph.arguments)
        stand_in: Array = self._input(array, free) if name else self._unnamed_input(array)
        self._taken.add(stand_in._value)
        self._taken_bytes += array.nbytes
        if is_shared:
            session.recorder.shared_memory.lend(stand_in._value, array, session.recorder)
        return stand_in

    def _is_result(self, name: str, item: object) -> bool:
        is_taken = self._session.recorder.stand_ins.known(item) in self._taken
        return is_taken or super()._is_result(name, item)

    def _variables(self) -> dict[str, object]:
        names = dict.fromkeys([*self._code.co_names, *self._read])
        return {name: self._namespace[name] for name in names if name in self._namespace}

    def _assign(self, name: str, item: object) -> None:
        self._namespace[name] = item

    def _unwrap(self) -> None:
        self._frame = None
        self._session.reachable.append(self._namespace)
        super()._unwrap()
        # A variable was made elsewhere, so it goes by the first line that reads it.
        graph = self._session.graph
        unplaced = {at for at, stack in enumerate(graph.column("stack")) if stack is None}
        for node in map(graph.peek, range(len(graph))):
            if not unplaced:
                break
            for source in unplaced.intersection(node.inputs):
                graph.amend(source, "stack", node.stack)
                unplaced.discard(source)


def _variables_read(tree: ast.Module, code: CodeType, namespace: dict[str, object]) -> list[str]:
    """Those that it reads before it assigns them, or through the notebook's functions."""
    found = _read_first(tree.body, set())
    names = [name for name in outside_names(code).variables if name in found]
    seen_classes: set[type] = set()
    for name in names:
        item = namespace.get(name)
        members = [item]
        cls = item if isinstance(item, type) else type(item)
        if cls not in seen_classes and cls.__module__ == namespace.get("__name__"):
            seen_classes.add(cls)
            members += [member for base in cls.__mro__ for member in vars(base).values()]
        for member in members:
            if type(member) is FunctionType and member.__globals__ is namespace:
                read = outside_names(member.__code__).variables
                names += [other for other in read if other not in names]
    return [name for name in names if name in namespace]


def _read_first(statements: list[ast.stmt], assigned: set[str]) -> set[str]:
    """The names that may be read before they are assigned. A loop is taken to run."""
    read: set[str] = set()
    for statement in statements:
        blocks: list[tuple[list[ast.stmt], set[str]]] = []
        parts: list[ast.AST] = [statement]
        targets = []  # the variables that it is sure to assign
        if isinstance(statement, ast.Assign):
            targets = stored_names(statement.targets)
        elif isinstance(statement, ast.For):
            targets = stored_names([statement.target])
            parts, blocks = [statement.iter, statement.target], [(statement.body, assigned)]
        elif isinstance(statement, ast.With):
            parts, blocks = [*statement.items], [(statement.body, assigned)]
        elif isinstance(statement, ast.While | ast.If):
            parts, blocks = [statement.test], [(statement.body, set(assigned))]
        if blocks:
            blocks.append((getattr(statement, "orelse", []), set(assigned)))
        names = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
        read |= {name.id for name in names if name not in targets} - assigned
        assigned |= {name.id for name in targets}
        for block in blocks:
            read |= _read_first(*block)
    return read


def trace_script(script: Path, arguments: Sequence[str], *, stats: bool) -> tuple[Trace, int]:
    """Take over the process, as `python SCRIPT`. Gives the trace and exit status, even on error."""
    main = Script(script, arguments, offering_arrays)
    tracing = CellTracing(main.source, main.namespace, name=script.stem, stats=stats)
    return tracing.trace, main.run(tracing)
