"""The one seam through which the core reaches the views, which load on first display."""

import sys
import weakref
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Any, Self

_numbers = count()
_living: dict[int, weakref.ref[Any]] = {}


def show(obj: object, **options: Any) -> Any:
    """Return the live view of `obj`, as an ipywidgets widget.

    >>> view = jv.show(jv.trace(np.sin, np.ones(2)))
    >>> view.selection = [1]  # selects node 1 on screen
    """
    return import_module("jitviz.views").view_of(obj, **options)


def exports() -> ModuleType:
    """What draws a trace as DOT, as SVG and as a page."""
    return import_module("jitviz.views.trace.export")


def living() -> dict[int, Any]:
    """A kernel's displayable objects, numbered from the oldest. Any thread may ask."""
    objects = {number: reference() for number, reference in _living.copy().items()}
    return {number: obj for number, obj in objects.items() if obj is not None}


class Displayable:
    """Shows its view when it is a cell's result, and is listed in JupyterLab's side panel."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if "ipykernel.kernelbase" in sys.modules:
            number, forget = next(_numbers), _living.pop
            _living[number] = weakref.ref(self, lambda _: forget(number))
            import_module("jitviz.views.lab.kernel").serve()
        return self

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return show(self)._repr_mimebundle_(**kwargs)
