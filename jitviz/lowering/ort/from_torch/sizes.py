"""Exporting a graph whose axes are dynamic, and what the exporter assumes of their sizes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from jitviz.dialects.torch.formulas import (
    COPY,
    Expression,
    excludes_only_ones,
    formula_of,
    is_shortcut,
    on_symbols,
    unclamped,
)
from jitviz.ir import Node, Value
from jitviz.lite.formulas import evaluate, names_in
from jitviz.lite.sizes import Sizes

_UNKNOWN = 3  # stands for a size that depends on the data


def _private() -> ModuleType:
    """An older PyTorch lacks these names, and lowers fixed shapes all the same."""
    return import_module("jitviz.dialects.torch.private.symbolic")


class ExportedSizes:
    """An axis is exported as dynamic unless it reads only names whose `example` is 0 or 1."""

    def __init__(self, example: Sizes) -> None:
        self.example = example
        self._names: dict[Expression, str] = {}  # the formula of each input's symbol
        self._guards: list[Any] = []  # the exporter's own list, which grows
        self._askers: list[Node | None] = []  # of each guard so far. None is ourselves.

    def settings(self) -> AbstractContextManager[object]:
        return _private().general_sizes() if self.example else nullcontext()

    def shape_of(self, value: Value) -> list[int]:
        shape: Any = value.type.shape
        shape = [evaluate(size, self.example) if type(size) is str else size for size in shape]
        return [_UNKNOWN if size is None else size for size in shape]

    def axes_of(self, value: Value) -> dict[int, Any]:
        return {
            axis: torch.export.Dim.AUTO
            for axis, size in enumerate(value.type.shape or ())
            if type(size) is str and any(self.example[name] > 1 for name in names_in(size))
        }

    def enter(self, values: Sequence[Value], tensors: Sequence[torch.Tensor]) -> None:
        """The exporter gives each axis a symbol of its own, so tell it which are alike."""
        axes: list[tuple[Any, Any]] = [
            (formula, size)
            for value, tensor in zip(values, tensors, strict=True)
            for formula, size in zip(value.type.shape or (), tensor.shape, strict=False)
            if type(formula) is str and isinstance(size, torch.SymInt)
        ]
        self._names = {_private().first_symbol(size): formula for formula, size in axes}
        known: dict[str, Any] = {name: n for name, n in self.example.items() if n < 2}
        for formula, size in sorted(axes, key=lambda axis: not axis[0].isidentifier()):
            self._guards = size.node.shape_env.guards
            if formula not in known and known.keys() >= set(names_in(formula)):
                known[formula] = on_symbols(formula, known)
            torch._check(size == known.setdefault(formula, size))
        self._askers = [None] * len(self._guards)

    def note_guards(self, node: Node) -> None:
        """Call once an op has been traced."""
        self._askers += [node] * (len(self._guards) - len(self._askers))

    def assumptions(self, last: Node) -> list[tuple[int, str]]:
        """Each with its node's id. Those that came after the tracing are put on `last`."""
        self.note_guards(last)
        found: dict[str, int] = {}
        for guard, node in zip(self._guards, self._askers, strict=True):
            condition, _ = unclamped(guard.expr)
            symbols = condition.free_symbols
            # Sizes of 1 are checked by running them.
            is_idle = is_shortcut(condition) or excludes_only_ones(condition)
            if node and node.op != COPY and symbols <= self._names.keys() and not is_idle:
                found.setdefault(
                    formula_of(condition, self._names) or self._fixing(symbols), node.id
                )
        return [(node_id, formula) for formula, node_id in found.items()]

    def _fixing(self, symbols: set[Expression]) -> str:
        formulas = sorted(self._names[symbol] for symbol in symbols)
        return " and ".join(f"{text} == {evaluate(text, self.example)}" for text in formulas)
