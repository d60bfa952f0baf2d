"""The JAX trace that sees each primitive that runs, with real arrays, and passes it on.

A jitted function arrives as one primitive with its jaxpr, and runs compiled as it always does.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, set_current_trace


class Recording(Protocol):
    def sees(self) -> bool: ...

    def needs_rules(self) -> bool:
        """Whether custom derivatives must be kept, for a backward pass to come."""

    def run(
        self, what: tuple[Primitive, Any] | ClosedJaxpr, args: Sequence[Any], run: Callable[[], Any]
    ) -> list[Any]:
        """Record a primitive with its parameters, or a jaxpr. `run` gives a list of outputs."""


class Interceptor(jax.core.Trace):
    stands_for: Any = None  # the trace that was current before

    def __init__(self, recording: Recording, outer: Any) -> None:
        super().__init__()
        self.recording: Recording | None = recording
        self.stands_for = outer

    def __getattr__(self, name: str) -> Any:
        """Such as `process_shard_map`, whose ops are then not seen."""
        return getattr(self.stands_for, name)

    def needs_rules(self) -> bool:
        outer = self.stands_for
        is_own = self.recording is not None and self.recording.needs_rules()
        return is_own or (isinstance(outer, Interceptor) and outer.needs_rules())

    def _run(self, what: Any, args: Sequence[Any], run: Callable[[], Any]) -> list[Any]:
        with jax.core.eval_context():
            if self.recording is None or not self.recording.sees():
                return run()
            return self.recording.run(what, args, run)

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return self.stands_for.stage_value(value)
        identity = jax.make_jaxpr(lambda item: item)(value)
        return self._run(identity, [value], lambda: [self.stands_for.stage_value(value)])[0]

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        def run() -> list[Any]:
            found = self.stands_for.process_primitive(primitive, args, params)
            return list(found) if primitive.multiple_results else [found]

        results = self._run((primitive, params), args, run)
        return results if primitive.multiple_results else results[0]

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(
        self, primitive: Any, function: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._with_rules(primitive, (function, jvp), args, params)

    def process_custom_vjp_call(
        self,
        primitive: Any,
        function: Any,
        forward: Any,
        backward: Any,
        args: Any,
        /,
        **params: Any,
    ) -> Any:
        return self._with_rules(primitive, (function, forward, backward), args, params)

    def _with_rules(self, primitive: Any, functions: Any, args: Any, params: Any) -> Any:
        if not self.needs_rules():
            return self.process_call(primitive, functions[0], args, params)
        with jax.core.eval_context():
            stage = jax.make_jaxpr(lambda *a: primitive.bind(*a, subfuns=functions, **params))
            jaxpr = stage(*args)

        def run() -> list[Any]:
            with set_current_trace(self.stands_for):
                return jaxpr_as_fun(jaxpr)(*args)

        return self._run(jaxpr, args, run)
