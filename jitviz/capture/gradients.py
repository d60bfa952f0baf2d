"""What `backward=True` does for every library."""

from contextlib import ExitStack
from typing import Self

from jitviz.capture.interface import Gradients
from jitviz.capture.session import Session
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Array
from jitviz.ir.tree import Branch, Leaf
from jitviz.runtime.state.objects import children_of


class Differentiation(ExitStack):
    """Enter it around the call, and then have it `record` the result's gradient."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._libraries: dict[str, Gradients] = {}
        self._gradients: dict[str, Array] = {}
        session.data.progress.expect_stages(2)

    def __enter__(self) -> Self:
        for library, capture in self._session.captures.items():
            if gradients := capture.gradients(self):
                self._libraries[library] = gradients
        return self

    def record(self, result: object) -> None:
        session = self._session
        if not session.recorder.recording:
            return
        outputs = float_arrays_of(result)
        if not outputs:
            raise UsageError("backward=True needs a result with floating-point arrays in it")
        dialect = dialect_of(outputs[0])
        if dialect is None or dialect.name not in self._libraries:
            name = dialect and dialect.name
            raise UsageError(f"backward=True cannot differentiate {name} arrays in this call")
        self._gradients = self._libraries[dialect.name].record(outputs, self._older_objects)
        for name, gradient in self._gradients.items():
            session.graph.side_results[f"{name}.grad"] = session.recorder.value_of(gradient)

    def original_of(self, obj: object) -> object:
        for gradients in self._libraries.values():
            obj = gradients.original_of(obj)
        return obj

    def hand_back(self, result: object) -> object:
        """Publish the gradients, and return the result as the caller gets it."""
        self._session.data.gradients = self._session.recorder.stand_ins.unwrap(self._gradients)
        for gradients in self._libraries.values():
            result = gradients.detached(result)
        return result

    def _older_objects(self) -> list[object]:
        """What the call did not make: its code's literals, its arguments and its state."""
        found = self._session.scanner.old_contents()
        found += [code.co_consts for code in self._session.recorder.locator.codes]
        pending = list(self._session.graph.arguments.values())
        while pending:
            tree = pending.pop()
            if isinstance(tree, Branch):
                pending += tree.children.values()
            elif isinstance(tree, Leaf):
                found.append(tree.value)
        return [item for item in found if type(item) not in (list, dict)]  # these may have changed


def float_arrays_of(obj: object, outermost: bool = True) -> list[Array]:
    """Those of a result. An object inside it, such as a key-value cache, is not part."""
    if dialect := dialect_of(obj):
        kind = dialect.type_of(obj)  # a Python number that was drawn has no size in memory
        return [obj] if "float" in kind.dtype and kind.itemsize > 0 else []
    if not outermost and not isinstance(obj, tuple | list | dict):
        return []
    children = obj.values() if isinstance(obj, dict) else (children_of(obj) or {}).values()
    return [array for child in children for array in float_arrays_of(child, outermost=False)]
