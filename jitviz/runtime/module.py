"""Modules: a hierarchy of named parameters, with methods that are graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from jitviz.dialects import dialect_of
from jitviz.display import Displayable
from jitviz.errors import UsageError
from jitviz.ir import Array, Graph, map_leaves
from jitviz.ir.scope import join_path
from jitviz.ir.tree import Branch, BranchKind, child_path
from jitviz.runtime.calling import CallError, named_arguments
from jitviz.runtime.executor import Executor, Launcher, completed
from jitviz.runtime.state.captured import CapturedState
from jitviz.runtime.state.objects import MAX_DEPTH, branch_kind, children_of, holds_data, is_module

if TYPE_CHECKING:
    from jitviz.traces.trace import Trace


class NoSuchMember(UsageError, AttributeError):
    """A module has no method, submodule or parameter of this name."""


@dataclass(eq=False)
class ModuleParts:
    """What a `Module` holds, kept apart because its attributes are the user's own names."""

    type_name: str
    raw: Any  # the traced object, or for an imported module the `Module` itself
    children: dict[str, Module]
    stored: tuple[dict[str, Array], dict[str, Array]]  # an imported one's parameters and buffers
    methods: dict[str, Method] = field(default_factory=dict)

    def own_arrays(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Parameters and buffers. They are read from the live object, which may rebind them."""
        if isinstance(self.raw, Module) and self.raw._parts is self:
            return self.stored
        raw: Any = self.raw
        if is_module(raw):
            return dict(raw.named_parameters(recurse=False)), dict(raw.named_buffers(recurse=False))
        return {name: item for name, item in _members(raw) if _is_weight(item)}, {}


class Module(Displayable):
    """Made by `jv.trace_module` and `jv.load`. Methods, submodules and parameters are attributes.

    Calling it calls `forward`, or else its only method.

    >>> import torch
    >>> module = jv.trace_module(torch.nn.Linear(3, 2), {"forward": torch.ones(3)})
    >>> module(torch.zeros(3)).shape, module.weight.shape
    (torch.Size([2]), torch.Size([2, 3]))
    """

    def __init__(
        self,
        type_name: str,
        *,
        functions: Mapping[str, GraphFunction] | None = None,
        children: Mapping[str, Module] | None = None,
        parameters: Mapping[str, Array] | None = None,
        buffers: Mapping[str, Array] | None = None,
        raw: Any = None,
    ) -> None:
        stored = dict(parameters or {}), dict(buffers or {})
        raw = self if raw is None else raw
        self._parts = ModuleParts(type_name, raw, dict(children or {}), stored)
        for name, function in (functions or {}).items():
            self._parts.methods[name] = Method(self, function)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module under the name "", then every one inside it, depth first."""
        pending, seen = [("", self)], set()
        while pending:
            path, module = pending.pop()
            if module not in seen:
                seen.add(module)
                yield path, module
                children = reversed(module._parts.children.items())
                pending += [(join_path(path, name), child) for name, child in children]

    def named_methods(self) -> Iterator[tuple[str, Method]]:
        """Every method, a submodule's under a dotted name."""
        for path, module in self.named_modules():
            for name, method in module._parts.methods.items():
                yield join_path(path, name), method

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        """Every weight as it is now, under the name that its node has as a label."""
        return self._named_arrays(0)

    def named_buffers(self) -> Iterator[tuple[str, Array]]:
        """The buffers of PyTorch modules, such as running statistics."""
        return self._named_arrays(1)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._parts.methods[main_method_of(self)](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_parts" not in vars(self):  # `copy` asks before there is any state
            raise AttributeError(name)
        for members in (self._parts.methods, self._parts.children, *self._parts.own_arrays()):
            if name in members:
                return members[name]
        keys = (*self._parts.children, *self._parts.own_arrays()[0])
        if any(key.startswith(f"{name}[") for key in keys):  # a plain object's list or dict
            modules = {id(child._parts.raw): child for child in self._parts.children.values()}
            held = getattr(self._parts.raw, name)
            if container := map_leaves(held, lambda item: modules.get(id(item), item)):
                return container
        traced = ", ".join(self._parts.methods) or "none"
        raise NoSuchMember(
            f"{self._parts.type_name} has no method, submodule or parameter {name!r}. "
            f"Its traced methods: {traced}."
        )

    def __getitem__(self, name: str | int) -> Any:
        """A method or submodule by its full name, or a `Sequential`'s child by its position."""
        found = dict(self.named_modules()) | dict(self.named_methods())
        if str(name) not in found:
            raise NoSuchMember(f"{self._parts.type_name} has no method or submodule {name!r}")
        return found[str(name)]

    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __dir__(self) -> list[str]:
        members = (self._parts.methods, self._parts.children, *self._parts.own_arrays())
        names = [name for table in members for name in table if name.isidentifier()]
        return [*super().__dir__(), *names]

    def __repr__(self) -> str:
        names = ", ".join(name for name, _ in self.named_methods())
        return f"<Module {self._parts.type_name}: {names or 'no traced methods'}>"

    def _named_arrays(self, role: int) -> Iterator[tuple[str, Array]]:
        seen = set()
        for path, module in self.named_modules():
            for name, array in module._parts.own_arrays()[role].items():
                if id(array) not in seen:
                    seen.add(id(array))
                    yield join_path(path, name), array


def parts_of(module: Module) -> ModuleParts:
    return module._parts


def main_method_of(module: Module) -> str:
    """The name of the method that a call of the module runs."""
    parts = module._parts
    for name in ("forward", "__call__"):
        if name in parts.methods:
            return name
    if len(parts.methods) == 1:
        return next(iter(parts.methods))
    names = ", ".join(name for name, _ in module.named_methods()) or "none"
    raise UsageError(f"{parts.type_name} has no traced forward. Its traced methods: {names}.")


@dataclass(eq=False)
class GraphFunction:
    """A graph as an unbound method. Its first argument is the owner, whose weights it reads."""

    name: str
    graph: Graph
    captured_state: CapturedState | None = None
    trace: Trace | None = None  # that recorded it, if one did

    def __post_init__(self) -> None:
        self.__name__ = self.name
        self._raw_owner: Any = None
        self._executor: Executor | None = None

    def get_executor(self) -> Executor:
        if self._executor is None:
            self._executor = Executor(self.graph, self.captured_state)
        return self._executor

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Method(owner, self)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<GraphFunction {self.name}: {len(self.graph):,} nodes>"


class Method(Displayable):
    """Call it like a Python method. It keeps its owner alive."""

    def __init__(self, owner: Any, function: GraphFunction | Callable[..., Any]) -> None:
        if not callable(function):
            raise UsageError(f"a method needs a function, not a {type(function).__name__}")
        self._module = owner if isinstance(owner, Module) else None
        self._raw_owner = owner._parts.raw if isinstance(owner, Module) else owner
        self._function = function
        if isinstance(function, GraphFunction):
            if function._raw_owner is None:
                function._raw_owner = self.raw_owner
            elif function._raw_owner is not self.raw_owner:
                raise UsageError(
                    f"{function.name} was traced on another object, and reads that one's weights. "
                    "Trace this one with jv.trace_module."
                )

    @property
    def owner(self) -> Module:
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
        return getattr(self.function, "__name__", type(self.function).__name__)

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
        if isinstance(self.function, GraphFunction):
            return self.function.get_executor()(*args, **kwargs)
        self._check_call(args, kwargs)
        return self.function(self.raw_owner, *args, **kwargs)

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
        if isinstance(self.function, GraphFunction):
            return self.function.get_executor().run_async(stack, kwargs, launcher)
        self._check_call(stack, kwargs)
        return completed(self.function, self.raw_owner, *stack, **kwargs)

    def __repr__(self) -> str:
        return f"<Method {self.name}({', '.join(self.argument_names)})>"

    def _graph_function(self) -> GraphFunction:
        if not isinstance(self.function, GraphFunction):
            raise UsageError(f"{self.name} is a Python function: jv.trace_module gives it a graph")
        return self.function

    def _signature(self) -> Signature:
        if isinstance(self.function, GraphFunction):
            return self.function.graph.signature
        signature = inspect.signature(self.function)
        parameters = list(signature.parameters.values())
        takes_self = parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL
        return signature.replace(parameters=parameters[1:] if takes_self else parameters)

    def _check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        named_arguments(self._signature().bind, args, kwargs, self.name, self.argument_names)

    def _arguments(self) -> list[tuple[str, bool]]:
        """Each argument's name, and whether it can be passed only by keyword."""
        traced = self.graph.arguments if isinstance(self.function, GraphFunction) else {}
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


def module_of(obj: Any) -> Module:
    """The hierarchy of a PyTorch module or a plain object, with no methods yet."""
    root = Module(type(obj).__name__, raw=obj)
    made, pending = {id(obj): root}, [root]
    while pending:
        module = pending.pop()
        raw = module._parts.raw
        for name, item in raw.named_children() if is_module(raw) else _members(raw):
            if _is_submodule(item):
                if id(item) not in made:
                    made[id(item)] = Module(type(item).__name__, raw=item)
                    pending.append(made[id(item)])
                module._parts.children[name] = made[id(item)]
    return root


def _is_weight(item: Any) -> bool:
    return dialect_of(item) is not None and hasattr(item, "shape")


def _is_submodule(item: Any) -> bool:
    cls = type(item)
    return is_module(item) or (holds_data(cls) and branch_kind(cls) is BranchKind.OBJECT)


def _members(obj: Any) -> Iterator[tuple[str, Any]]:
    """The arrays and objects that `obj` holds, directly or through lists, tuples and dicts."""
    pending, seen = [("", obj, 0)], set()
    while pending:
        path, item, depth = pending.pop()
        if depth and (_is_weight(item) or _is_submodule(item)):
            yield path, item
        elif depth < MAX_DEPTH and id(item) not in seen and (not depth or holds_data(type(item))):
            seen.add(id(item))
            children = reversed((children_of(item) or {}).items())
            pending += [(child_path(path, key), child, depth + 1) for key, child in children]
