"""PyTorch ops: their names, their effects, and what evaluates them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash

from jitviz.dialects.torch import private
from jitviz.dialects.torch.packing import packing, takes_packed
from jitviz.dialects.torch_names import is_torch_array_op
from jitviz.errors import ReplayError
from jitviz.ir import Node

# In training they update their running statistics, though their schemas do not say so.
_NORMS = (
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_batch_norm_impl_index", "instance_norm"),
)
_RUNNING_STATISTICS, _TRAINING = slice(3, 5), 5
_SETS_STORAGE = "aten.set_.source_Storage"  # recorded with a tensor in place of the storage
_UNTAGGED_DYNAMIC = ("_pack_padded_sequence", "nonzero_numpy")

# Every op that was recorded here, so that a trace of a custom op replays though no file may
# name one.
_SEEN: dict[str, Any] = {}


@dataclass(frozen=True)
class OpFacts:
    name: str
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes
    updates_statistics: bool
    random: bool
    dropout_position: int | None  # where a rate of zero means that nothing is drawn
    dynamic: bool
    allocates: bool  # its result is uninitialised
    reads_data: bool  # and not only shapes
    bookkeeping: bool  # it computes nothing, as the profiler's marks in an optimiser

    @cached_property
    def has_effects(self) -> bool:
        return bool(self.written) or self.updates_statistics or self.random

    def written_by(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        found = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]
        if self.updates_statistics and args[_TRAINING]:
            found += args[_RUNNING_STATISTICS]
        groups = [item if isinstance(item, list | tuple) else [item] for item in found]
        return [tensor for group in groups for tensor in group if tensor is not None]

    def draws(self, args: tuple[Any, ...]) -> bool:
        at = self.dropout_position
        return self.random and (at is None or (at < len(args) and args[at] != 0))


_FACTS: dict[int, OpFacts] = {}


def facts_of(op: Any) -> OpFacts:
    facts = _FACTS.get(id(op))  # hashing an op runs Python code
    if facts is None:
        schema = private.schema_of(op)
        base_name = schema.name.partition("::")[2]
        names = [argument.name for argument in schema.arguments]
        facts = _FACTS[id(op)] = OpFacts(
            name="torch.set_storage" if str(op).startswith(_SETS_STORAGE) else str(op),
            written=tuple(
                (position, argument.name)
                for position, argument in enumerate(schema.arguments)
                if argument.alias_info and argument.alias_info.is_write
            ),
            updates_statistics=base_name in _NORMS,
            random=torch.Tag.nondeterministic_seeded in op.tags,
            dropout_position=names.index("dropout_p") if "dropout_p" in names else None,
            dynamic=torch.Tag.dynamic_output_shape in op.tags or base_name in _UNTAGGED_DYNAMIC,
            allocates="empty" in base_name and "out" not in names,
            reads_data=not (
                op.is_view
                or base_name.startswith(("new_", "set_", "_unsafe_view", "sym_", "is_"))
                or base_name.endswith("_like")
            ),
            bookkeeping=schema.name.startswith(("profiler::", "prim::")),
        )
        _SEEN[str(op)] = op
    return facts


def overload_named(name: str) -> Any:
    """The dispatcher's op of this name, or None."""
    if name in _SEEN or not is_torch_array_op(name):
        return _SEEN.get(name)
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, private.OpOverload) else None


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    tensor.data = data


def _set_storage(tensor: torch.Tensor, holder: torch.Tensor, *geometry: Any) -> torch.Tensor:
    return tensor.set_(holder.untyped_storage(), *geometry)


def _set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    tensor.grad = grad
    return grad


def _accumulate_grad(tensor: torch.Tensor, grad: torch.Tensor) -> torch.Tensor | None:
    return _set_grad(tensor, grad) if tensor.grad is None else tensor.grad.add_(grad)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)


def global_random_state() -> str:
    with private.hidden_from_modes():
        state = private.TensorBase.numpy(torch.default_generator.get_state())
    return xxhash.xxh3_64_hexdigest(state.data)


def _by_lookup(name: str) -> Callable[..., Any]:
    # Looked up at each call, so that a trace around a replay sees it.
    return lambda *args, **kwargs: getattr(torch, name)(*args, **kwargs)


_UNDISPATCHED: dict[str, Callable[..., Any]] = {
    **{f"torch.{name}": _by_lookup(name) for name in ("from_numpy", "as_tensor", "tensor")},
    **{f"torch.{name}": _by_lookup(name) for name in ("asarray", "get_rng_state", "set_rng_state")},
    "torch.manual_seed": _seed,
    "torch.random_state": global_random_state,
    "torch.set_generator": lambda generator, source: generator.set_state(source.get_state()),
    "torch.set_data": _set_data,
    "torch.set_storage": _set_storage,
    "torch.assign": lambda target, source: target.copy_(source),
    "torch.set_grad": _set_grad,
    "torch.accumulate_grad": _accumulate_grad,
    "torch.has_grad": lambda tensor, grad: tensor.grad is grad,
}


def _with_workspace(op: Any) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with torch.enable_grad():
            return op(*(item.detach() if torch.is_tensor(item) else item for item in args))

    return run


def function_of(node: Node) -> Callable[..., Any]:
    function = _UNDISPATCHED.get(node.op) or overload_named(node.op)
    if function is None:
        raise ReplayError(f"{node.op} is not an array op of PyTorch {torch.__version__}")
    # This kernel returns the workspace of its backward pass only while gradients are on.
    if node.op == "aten.mkldnn_rnn_layer.default" and len(node.outputs) == 4:
        return _with_workspace(function)
    return packing(function) if takes_packed(node.op) else function
