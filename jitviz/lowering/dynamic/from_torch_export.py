"""A torch.export program with symbolic shapes, in the form that `dynamic=` gives a trace.

Every node keeps its id. Arithmetic on sizes becomes formulas, and assertions on them conditions.
"""

import re
from dataclasses import replace
from itertools import chain

from jitviz.errors import UsageError
from jitviz.ir import Form, Graph, GraphBuilder, Kind, Node, Value
from jitviz.ir.tree import map_tree
from jitviz.lite.formulas import names_in, rewritten
from jitviz.lite.manifest import Condition, SizeLimits
from jitviz.lite.sizes import Sizes, of_inputs
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.size_search import meet, moved
from jitviz.lowering.dynamic.axes import Declared
from jitviz.runtime.exported_ops import CHECK_LENGTHS, SIZE, size_type

_EXPORTED = "The program was exported for that."
_SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"},
    **{"pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "and", "or": "or"},
}
_TEMPLATES = {
    **{f"numpy.operator.{name}": f"a {sign} b" for name, sign in _SIGNS.items()},
    **{f"numpy.{name}imum": f"{name}(a, b)" for name in ("min", "max")},
    **{f"numpy.{name}": f"{name}(a)" for name in ("floor", "ceil")},
    **{f"python.{name}": f"{name}(a)" for name in ("int", "float", "round")},
    **{"numpy.operator.neg": "-a", "numpy.operator.abs": "abs(a)", "numpy.logical_not": "not a"},
    **{"python.bool": "a"},
}
_TYPES = {"int": int, "int64": int, "float": float, "float64": float, "bool": bool}
_EXAMPLES = (8, 12, 16, 32, 64, 128, 256, 512, 1024, 6, 4, 3, 2)


def with_formulas(
    source: Graph, declared: Declared, inputs: Inputs | None
) -> tuple[Graph, SizeLimits]:
    """`declared` gives the program's symbols other names."""
    converter = _Converter(source, _renamings(source, declared))
    for node in source:
        converter.add(node)
    new = converter.builder.values.__getitem__
    graph = replace(
        converter.builder.finish(),
        signature=source.signature,
        arguments={name: map_tree(tree, new) for name, tree in source.arguments.items()},
        result=source.result and map_tree(source.result, new),
    )
    conditions, names = converter.conditions, converter.input_names
    example = _example(graph, names, [item.formula for item in conditions], inputs)
    return graph, SizeLimits(conditions, names, example, is_exported=True)


def _renamings(graph: Graph, declared: Declared) -> dict[str, str]:
    names: dict[str, str] = {}
    for value, axes in declared.items():
        for axis, name in axes.items():
            symbol = (value.type.shape or ())[axis]
            place = f"axis {axis} of {graph.nodes[value.node].label}"
            if not isinstance(symbol, str):
                mend = "Export it again with dynamic_shapes."
                raise UsageError(f"dynamic names {place}, which the program fixes. {mend}")
            is_plain = symbol.isidentifier() and name.isidentifier()
            if is_plain and names.setdefault(symbol, name) != name:
                raise UsageError(f"{place} is {name}, and the program has it be {names[symbol]}")
    return names


class _Converter:
    def __init__(self, source: Graph, names: dict[str, str]) -> None:
        self.builder = GraphBuilder(source)
        self.conditions: list[Condition] = []
        self._names = names
        shapes = (node.outputs[0].type.shape or () for node in source.inputs)
        sizes = [self._renamed(size) for size in chain(*shapes) if isinstance(size, str)]
        self.input_names = list(dict.fromkeys(chain(*map(names_in, sizes))))
        self._formulas: dict[Value, str] = {}  # of the numbers, in the names of `_homes`
        self._homes: dict[str, tuple[Value, int | None]] = {}  # a new value, and its axis
        self._meanings: dict[str, str] = {}  # of those names, in the inputs' own

    def add(self, node: Node) -> None:
        builder = self.builder
        builder.move_to(node)
        if node.op == CHECK_LENGTHS:
            self._add_conditions(node, self._ranges(node))
        elif node.op == SIZE:
            pairs = zip(node.operands, node.kwargs["axes"], strict=True)
            sizes = {n: str(self._renamed((v.type.shape or ())[axis])) for v, (n, axis) in pairs}
            self._add_conditions(node, [rewritten(node.kwargs["formula"], sizes)])
        elif node.op == "aten._assert_scalar.default" and (formula := self._of_inputs(node)):
            self._add_conditions(node, [formula])
        elif formula := self._formula(node):
            (value,) = node.outputs
            homes = {name: self._homes[name] for name in names_in(formula)}
            kind = _TYPES[value.type.dtype]
            text = f"float({formula})" if kind is float else formula
            settings = {"formula": text, "axes": [(n, axis) for n, (_, axis) in homes.items()]}
            operands = tuple(home for home, _ in homes.values())
            (builder.values[value],) = builder.add(
                SIZE, operands, settings, [size_type(kind)]
            ).outputs
            self._formulas[value] = formula
        else:
            for value in builder.copy(node).outputs:
                shape = value.type.shape and tuple(map(self._renamed, value.type.shape))
                value.type = value.type._replace(shape=shape)

    def _renamed(self, size: object) -> str:
        if not isinstance(size, str):
            return size  # type: ignore[return-value]
        return re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), size)

    def _formula(self, node: Node) -> str | None:
        if node.op == "aten.sym_size.int":
            return self._home(*node.args)
        if node.op == "aten.sym_numel.default":
            axes = range(len(node.args[0].type.shape))
            return " * ".join(self._home(node.args[0], axis) for axis in axes) or "1"
        if node.op not in _TEMPLATES or any(v.type.form is not Form.SCALAR for v in node.operands):
            return None
        operands = [
            self._formulas.get(item) or self._home(item, None)
            if type(item) is Value
            else repr(item)
            for item in node.args
        ]
        return rewritten(_TEMPLATES[node.op], dict(zip("ab", operands, strict=False)))

    def _home(self, value: Value, axis: int | None) -> str:
        """A name for an axis of a value, or with no axis for a number that an op gave."""
        size = None if axis is None else self._renamed((value.type.shape or ())[axis])
        is_named = isinstance(size, str) and size.isidentifier()
        name = str(size) if is_named else f"_{len(self._homes)}"
        self._homes.setdefault(name, (self.builder.values[value], axis))
        if size is not None:
            self._meanings[name] = re.sub(r"\bM(in|ax)\(", r"m\1(", str(size))
        return name

    def _of_inputs(self, node: Node) -> str | None:
        """What an assertion says, unless it is about the data."""
        if (formula := self._formulas.get(node.args[0])) is None:
            return None
        formula = rewritten(formula, self._meanings)
        try:
            return formula if {*names_in(formula)} <= {*self.input_names} else None
        except ValueError:
            return None

    def _ranges(self, node: Node) -> list[str]:
        formulas = []
        for symbol, (lower, upper) in node.kwargs["ranges"].items():
            name = self._renamed(symbol)
            formulas += [f"{name} >= {lower}"] if lower else []
            formulas += [] if upper is None else [f"{name} <= {upper}"]
        return formulas

    def _add_conditions(self, node: Node, formulas: list[str]) -> None:
        """The module checks them before each call, so the guard itself is left nothing to do."""
        settings = {"formula": "True", "axes": []}
        self.builder.add(SIZE, (), settings, kind=Kind.GUARD, expected=True)
        known = {item.formula for item in self.conditions}
        self.conditions += [Condition(f, node.id, _EXPORTED) for f in formulas if f not in known]


def _example(graph: Graph, names: list[str], conditions: list[str], inputs: Inputs | None) -> Sizes:
    """Sizes to translate at. None is 0 or 1, if that can be."""
    options = [dict.fromkeys(names, size) for size in _EXAMPLES]
    if inputs is not None:
        sample = of_inputs([(n.label, n.outputs[0].type.shape) for n in graph.inputs], inputs)
        wide = sample if min(sample.values()) > 1 else moved(sample, conditions)
        options.insert(0, wide)
    for option in options:
        for name in names:  # each on its own, where the conditions allow that
            own = [formula for formula in conditions if names_in(formula) == (name,)]
            bounds = [int(bound) for formula in own for bound in re.findall(r"\b\d+\b", formula)]
            sizes = (n for n in (option[name], *_EXAMPLES, *bounds) if meet({name: n}, own))
            option[name] = next(sizes, option[name])
    return next((option for option in options if meet(option, conditions)), options[0])
