"""What torch.export assumed of the sizes besides their ranges, such as that one is even."""

import re
from collections.abc import Iterable, Mapping

from jitviz.importers.builder import ImportBuilder
from jitviz.ir import Kind, Value
from jitviz.lite.formulas import names_in
from jitviz.runtime.exported_ops import SIZE

_SIZE = re.compile(r"(L(?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_SPELLINGS = {"math.trunc": "int", "math.": "", "torch.sym_": ""}


def add_size_guards(
    builder: ImportBuilder, guards: Iterable[str], inputs: Mapping[str, Value]
) -> list[str]:
    """`guards` are Python, with `inputs` under their paths. Returns those that it cannot check."""
    unread = []
    for guard in guards:
        if ".stride()" in guard or ".storage_offset()" in guard:
            continue
        homes: dict[str, tuple[Value, int]] = {}
        formula = guard
        for match in (match for match in _SIZE.finditer(guard) if match[1] in inputs):
            value, axis = inputs[match[1]], int(match[2])
            name = f"{builder.graph.nodes[value.node].label}_axis{axis}"
            homes[name], formula = (value, axis), formula.replace(match[0], name)
        for theirs, ours in _SPELLINGS.items():
            formula = formula.replace(theirs, ours)
        if not _is_formula_in(formula, homes):
            unread.append(guard)
            continue
        operands = tuple(value for value, _ in homes.values())
        settings = {"formula": formula, "axes": [(n, axis) for n, (_, axis) in homes.items()]}
        builder.add(SIZE, operands, settings, kind=Kind.GUARD, expected=True)
    return unread


def _is_formula_in(formula: str, names: Iterable[str]) -> bool:
    try:
        return set(names_in(formula)) <= set(names)
    except ValueError:
        return False
