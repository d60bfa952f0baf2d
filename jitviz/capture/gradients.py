"""`backward=True`: recording the gradient of a call's result."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

from jitviz.capture.numpy.snapshots import Snapshots
from jitviz.capture.session import Session
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir.tree import Branch, Leaf
from jitviz.runtime.objects import children_of, replace_leaves


class Differentiation:
    """Enter it around the call, and then have it `record` the result's gradient."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._settings = ExitStack()
        self._torch: Any = None
        self._gradients: dict[str, Any] = {}
        session.trace.state._expect_stages(2)

    def __enter__(self) -> None:
        self._session.recorder.before_write = Snapshots(self._session.recorder)
        if self._session.recorder.torch:
            gradients = import_module("jitviz.capture.torch.gradients")
            self._torch = gradients.TorchGradients(self._session.recorder, self._settings)
            self._session.substitute = self._torch.substitute

    def __exit__(self, *exception: object) -> None:
        self._settings.close()

    def record(self, result: Any) -> None:
        session = self._session
        if not session.recorder.recording:
            return
        outputs = [array for array in _arrays_of(result) if "float" in str(array.dtype)]
        if not outputs:
            raise UsageError("backward=True needs a result with floating-point arrays in it")
        dialect = dialect_of(outputs[0])
        if dialect and dialect.name == "torch":
            self._gradients = self._torch.record(outputs)
        else:
            gradients = import_module("jitviz.capture.numpy.gradients")
            self._gradients = gradients.record(session.recorder, outputs, _settings(session))
        for name, gradient in self._gradients.items():
            session.graph.side_results[f"{name}.grad"] = session.flattener.value_of(gradient)

    def original_of(self, obj: Any) -> Any:
        return replace_leaves(obj, self._torch.original_of, {}) if self._torch else obj

    def hand_back(self, result: Any) -> Any:
        """Publish the gradients. The result loses its history, which they have used up."""
        self._session.trace._gradients = self._session.numpy.unwrap(self._gradients)
        return replace_leaves(result, self._torch.detached, {}) if self._torch else result


def _settings(session: Session) -> list[Any]:
    """The objects that the call did not make: its code's literals, its arguments and its state."""
    found = [code.co_consts for code in session.recorder.locator.codes] + session.survey.found()
    pending = list(session.graph.arguments.values())
    while pending:
        tree = pending.pop()
        if isinstance(tree, Branch):
            pending += tree.children.values()
        elif isinstance(tree, Leaf):
            found.append(tree.value)
    return [item for item in found if type(item) not in (list, dict)]  # these may have changed


def _arrays_of(obj: Any, outermost: bool = True) -> list[Any]:
    """The arrays of a result. An object inside it, such as a key-value cache, is not part."""
    if dialect_of(obj):
        return [obj] if hasattr(obj, "dtype") else []
    if not outermost and not isinstance(obj, tuple | list | dict):
        return []
    children = obj.values() if isinstance(obj, dict) else (children_of(obj) or {}).values()
    return [array for child in children for array in _arrays_of(child, outermost=False)]
