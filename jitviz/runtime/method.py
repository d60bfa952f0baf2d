"""Methods: a function, usually a graph, bound to the object that owns its weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from jitviz.display import Displayable
from jitviz.errors import UsageError
from jitviz.ir import Graph
from jitviz.ir.tree import Branch
from jitviz.runtime.executor import Executor, Launcher, completed
from jitviz.runtime.inputs import CallError
from jitviz.runtime.surroundings import Surroundings

if TYPE_CHECKING:
    from jitviz.runtime.module import Module


class GraphFunction:
    """A graph as an unbound method. Its first argument is the owner, whose weights it reads."""

    def __init__(
        self, name: str, graph: Graph, surroundings: Surroundings | None = None, trace: Any = None
    ) -> None:
        self.name = self.__name__ = name
        self.graph = graph
        self._surroundings = surroundings
        self._trace = trace  # the `Trace` that recorded it, if one did
        self._raw_owner: Any = None
        self._executor: Executor | None = None

    def get_executor(self) -> Executor:
        if self._executor is None:
            self._executor = Executor(self.graph, self._surroundings)
        return self._executor

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Method(owner, self)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<GraphFunction {self.name}: {len(self.graph):,} nodes>"


class Method(Displayable):
    """Call it like a Python method. It keeps its owner alive."""

    def __init__(self, owner: Any, function: GraphFunction | Callable[..., Any]) -> None:
        from jitviz.runtime.module import Module

        if not callable(function):
            raise UsageError(f"a method needs a function, not a {type(function).__name__}")
        self._module = owner if isinstance(owner, Module) else None
        self._raw_owner = owner._raw if isinstance(owner, Module) else owner
        self._function = function
        if isinstance(function, GraphFunction):
            if function._raw_owner is None:
                function._raw_owner = self._raw_owner
            elif function._raw_owner is not self._raw_owner:
                raise UsageError(
                    f"{function.name} was traced on another object, and reads that one's weights. "
                    "Trace this one with jv.trace_module."
                )

    @property
    def owner(self) -> Module:
        from jitviz.runtime.module import module_of

        if self._module is None:
            self._module = module_of(self._raw_owner)
        return self._module

    @property
    def raw_owner(self) -> Any:
        """The bare object: what was traced, or for an imported module the module itself."""
        return self._raw_owner

    @property
    def function(self) -> Any:
        """The unbound function."""
        return self._function

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    @property
    def graph(self) -> Graph:
        """The graph as it was recorded."""
        return self._graph_function().graph

    def get_executor(self) -> Executor:
        """What runs the graph. It is built on first use."""
        return self._graph_function().get_executor()

    @property
    def num_inputs(self) -> int:
        """The number of arguments, `self` included."""
        return len(self.argument_names) + 1

    @property
    def argument_names(self) -> list[str]:
        """Without `self`. `*args` and `**kwargs` count as what they held when traced."""
        return [name for name, _ in self._arguments()]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._function, GraphFunction):
            return self._function.get_executor()(*args, **kwargs)
        self._check_call(args, kwargs)
        return self._function(self._raw_owner, *args, **kwargs)

    def run(self, stack: list[Any]) -> None:
        """Replace the arguments in `stack` with the result. No default is filled in."""
        places = self._arguments()
        if len(stack) < len(places):
            raise CallError(
                f"run fills in no defaults: {self.name} takes {', '.join(self.argument_names)}, "
                f"and the stack holds {len(stack)} of them"
            )
        keywords = [name for name, by_keyword in places if by_keyword]
        split = len(stack) - len(keywords)
        stack[:] = [self(*stack[:split], **dict(zip(keywords, stack[split:], strict=True)))]

    def run_async(
        self,
        stack: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        task_launcher: Launcher | None = None,
    ) -> Future[Any]:
        """Start on this thread, and return a future that carries the result or the error.

        Arguments that do not fit raise at once. `task_launcher`, such as a pool's `submit`, is
        given one callable for each fork, and one more whenever a suspended task can go on.
        """
        if not isinstance(stack, list | tuple):
            raise CallError(f"run_async takes a list of arguments, not a {type(stack).__name__}")
        launcher = getattr(task_launcher, "submit", task_launcher)
        if launcher is not None and not callable(launcher):
            raise CallError(f"task_launcher takes a callable such as pool.submit, not {launcher!r}")
        kwargs = kwargs or {}
        if isinstance(self._function, GraphFunction):
            return self._function.get_executor().run_async(stack, kwargs, launcher)
        self._check_call(stack, kwargs)
        return completed(self._function, self._raw_owner, *stack, **kwargs)

    def __repr__(self) -> str:
        return f"<Method {self.name}({', '.join(self.argument_names)})>"

    def _graph_function(self) -> GraphFunction:
        if not isinstance(self._function, GraphFunction):
            raise UsageError(f"{self.name} is a Python function: jv.trace_module gives it a graph")
        return self._function

    def _signature(self) -> Signature:
        if isinstance(self._function, GraphFunction):
            return self._function.graph.signature
        signature = inspect.signature(self._function)
        parameters = list(signature.parameters.values())
        takes_self = parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL
        return signature.replace(parameters=parameters[1:] if takes_self else parameters)

    def _check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            self._signature().bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.argument_names) or "no arguments"
            raise CallError(f"{error}: {self.name} takes {names}") from None

    def _arguments(self) -> list[tuple[str, bool]]:
        """Each argument's name, and whether it can be passed only by keyword."""
        traced = self.graph.arguments if isinstance(self._function, GraphFunction) else {}
        found: list[tuple[str, bool]] = []
        for name, parameter in self._signature().parameters.items():
            tree = traced.get(name)
            keys = tree.children if isinstance(tree, Branch) else {}
            if parameter.kind is Parameter.VAR_POSITIONAL:
                found += [(f"{name}[{index}]", False) for index in keys]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                found += [(key, True) for key in keys]
            else:
                found.append((name, parameter.kind is Parameter.KEYWORD_ONLY))
        return found
