"""Parameters whose names Python would not allow, such as the `input.1` of an ONNX model."""

from inspect import Parameter
from keyword import iskeyword
from typing import Any


class _OddlyNamed(Parameter):
    __slots__ = ("_odd_name",)

    def __init__(self, name: str, kind: Any, *, default: Any, annotation: Any = Parameter.empty):
        super().__init__("_", kind, default=default, annotation=annotation)
        self._odd_name = name

    @property
    def name(self) -> str:
        return self._odd_name


def parameter_named(
    name: str, kind: Any = Parameter.POSITIONAL_OR_KEYWORD, default: Any = Parameter.empty
) -> Parameter:
    ordinary = name.isidentifier() and not iskeyword(name)
    return (Parameter if ordinary else _OddlyNamed)(name, kind, default=default)
