"""The links between instructions, held to the syntax tree of real modules."""

import argparse
import ast
import asyncio.tasks
import dis
import inspect
import statistics
from types import CodeType

import pytest

from jitviz.capture.bytecode import Flow


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def dotted_name(operand):
    if len(operand) != 1:
        return None
    if operand[0].op == "LOAD_ATTR":
        return f"{dotted_name(operand[0].operands[0])}.{operand[0].argument}"
    return operand[0].argument if operand[0].op.startswith("LOAD_") else None


@pytest.mark.parametrize("module", [argparse, statistics, inspect, asyncio.tasks])
def test_each_call_is_linked_to_its_function_and_arguments(module):
    source = inspect.getsource(module)
    calls = {
        (node.end_lineno, node.end_col_offset): node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).replace(".", "").isidentifier()
    }
    checked = 0
    for code in codes_in(compile(source, "module", "exec")):
        ends = {item.offset: item.positions[1::2] for item in dis.get_instructions(code)}
        for step in Flow(code).steps:
            call = calls.get(ends[step.offset])
            name = step.op == "CALL" and dotted_name(step.operands[0])
            # `with f():` and `@f()` make a second call at the same place, of something nameless.
            if call and isinstance(name, str) and "__" not in name:
                assert name == ast.unparse(call.func)
                assert len(step.operands) == 1 + len(call.args) + len(call.keywords)
                assert step.keywords == tuple(keyword.arg for keyword in call.keywords)
                checked += 1
    assert checked > 0.9 * len(calls)
