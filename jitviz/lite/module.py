"""A lowered module as it is read from a file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitviz import container
from jitviz.errors import BackendError, GuardError, ReplayError, UsageError, explained
from jitviz.lite import calling, checks, sizes
from jitviz.lite.engine import Engine, Providers, checked_providers, session_options
from jitviz.lite.manifest import FORMAT, Manifest, StoredMethod, positions_in

DEBUG_INFO_ATTRIBUTE = "__backend_debug_info"


class BackendDebugInfo:
    """The holder of a runtime that has no IR. It stays empty."""

    def get_debug_info_map(self) -> None:
        return None


class LiteMethod:
    def __init__(self, method: StoredMethod, engine: Engine, module_id: str) -> None:
        self._method = method
        self._engine = engine
        self._module_id = module_id
        self._flatten = calling.Flattener(method)
        self._shapes = [(port.label, port.shape) for port in method.inputs]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        method = self._method
        arrays = self._flatten(args, kwargs)
        outputs = self.run(arrays)
        for target, _ in method.writes:
            others = arrays[:target] + arrays[target + 1 :]
            if any(np.may_share_memory(arrays[target], other) for other in others):
                fault = f"argument {method.inputs[target].label} is written, and overlaps another"
                raise ReplayError(f"{fault}. Pass a copy.")
        for target, source in method.writes:
            arrays[target][...] = outputs[source]
        return calling.build(method.result, outputs)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From flat inputs to flat outputs, with every check made and no argument written."""
        method = self._method
        calling.check_inputs(method.inputs, arrays, method.is_onnx)
        if method.limits:
            found = sizes.of_inputs(self._shapes, arrays)
            if broken := sizes.first_broken(method.limits, found):
                message = sizes.refusal(broken, found, broken.place)
                raise GuardError(message, [broken.handle], self._module_id)
        try:
            outputs = self._engine.call(method.inputs, method.outputs, arrays)
        except BackendError as error:
            explained(error, self._module_id)
            raise
        checks.verify(method.checks, outputs, self._module_id)
        if method.limits and method.limits.is_exported:
            sizes.warn_if_unexamined(self._shapes, arrays)
        return outputs


class LiteModule:
    """Call it with NumPy arrays, as the traced function was called. Methods are attributes."""

    def __init__(self, methods: Mapping[str, LiteMethod], main: str | None) -> None:
        self.methods = dict(methods)
        self._main = main
        setattr(self, DEBUG_INFO_ATTRIBUTE, BackendDebugInfo())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self._main is None:
            raise UsageError(f"this module has no forward; call one of {', '.join(self.methods)}")
        return self.methods[self._main](*args, **kwargs)

    def __getattr__(self, name: str) -> LiteMethod:
        if name not in vars(self).get("methods", ()):
            raise AttributeError(f"this module has no method {name!r}")
        return self.methods[name]

    def __repr__(self) -> str:
        return f"<LiteModule: {', '.join(self.methods)}>"


def load(
    path: container.FilePath, *, providers: Providers | None = None, threads: int | None = None
) -> LiteModule:
    """Open a .jvm file. `providers` are ONNX Runtime's, and default to the CPU.

    >>> jv.lower(jv.trace(np.negative, np.ones(2))).save("negative.jvm")
    >>> jv.lite.load("negative.jvm")(np.ones(2))
    array([-1., -1.])
    """
    return _open(container.read(path, FORMAT), providers, threads)


def from_bytes(
    data: container.Bytes, *, providers: Providers | None = None, threads: int | None = None
) -> LiteModule:
    """Like `load`, for the content of a file.

    >>> from pathlib import Path
    >>> jv.lower(jv.trace(np.negative, np.ones(2))).save("negative.jvm")
    >>> jv.lite.from_bytes(Path("negative.jvm").read_bytes())(np.ones(2))
    array([-1., -1.])
    """
    return _open(container.unpack(data, FORMAT), providers, threads)


def _open(
    stored: container.Container, providers: Providers | None, threads: int | None
) -> LiteModule:
    providers = checked_providers(providers)
    manifest = stored.decode("manifest", Manifest)
    methods = {}
    try:
        if manifest.main is not None and manifest.main not in manifest.methods:
            raise ValueError("its main method is missing")
        for name, method in manifest.methods.items():
            weights = {weight.name: weight.read(stored) for weight in method.weights}
            model, options = bytes(stored.part(method.model)), session_options(threads)
            engine = Engine(model, weights, method.handles, options, providers)
            _verify(method, engine)
            methods[name] = LiteMethod(method, engine, manifest.module_id)
    except UsageError:
        raise
    except BackendError as error:
        if providers != checked_providers(None):  # it is likelier their fault than the file's
            raise
        raise stored.damaged(f"its model cannot be loaded. {error.args[0]}") from error
    except (ValueError, OverflowError) as error:
        raise stored.damaged(str(error)) from error
    return LiteModule(methods, manifest.main)


def _verify(method: StoredMethod, engine: Engine) -> None:
    inputs = [port.repeats for port in method.inputs if port.repeats is not None]
    inputs += [position for item in method.parameters for position in positions_in(item.tree)]
    inputs += [target for target, _ in method.writes]
    outputs = positions_in(method.result) + [source for _, source in method.writes]
    outputs += [position for check in method.checks for position in check.outputs]
    for positions, ports in ((inputs, method.inputs), (outputs, method.outputs)):
        if max(positions, default=-1) >= len(ports):
            raise ValueError("it refers to an input or output that it lacks")
    if method.limits:
        sizes.verify(method.limits, [port.shape for port in method.inputs])
    session = engine.session
    pairs = ((method.inputs, session.get_inputs()), (method.outputs, session.get_outputs()))
    for ports, actual in pairs:
        if {port.name for port in ports} != {item.name for item in actual}:
            raise ValueError("its model has other inputs or outputs than its manifest")
    for check in method.checks:
        if len(check.outputs) != (2 if check.reading in checks.OF_TWO_ARRAYS else 1):
            raise ValueError("a guard has the wrong number of operands")
