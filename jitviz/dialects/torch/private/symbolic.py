"""The private PyTorch names behind symbolic sizes. Importing this loads Dynamo."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from jitviz.dialects.torch.releases import is_before, need, refusal

_FEATURE, _SINCE = "Lowering for any size", "2.13"
if is_before(_SINCE):  # its ops take a symbolic size for at least 2 in more places
    raise refusal(_FEATURE, _SINCE, "")
_need = partial(need, feature=_FEATURE, since=_SINCE)

_SHAPES = "torch.fx.experimental.symbolic_shapes"
ShapeEnv: Any = _need(f"{_SHAPES}:ShapeEnv")
DataDependentError = _need(f"{_SHAPES}:GuardOnDataDependentSymNode")
FakeTensor = _need("torch._subclasses.fake_tensor:FakeTensor")
python_dispatcher: Callable[[], Any] = _need("torch._dispatch.python:enable_python_dispatcher")
# In it, a dispatch mode gets ops such as `linear` whole, since autograd is what takes them apart.
below_autograd: Callable[[], Any] = _need("torch._C:_AutoDispatchBelowADInplaceOrView")

_DYNAMIC = _need(f"{_SHAPES}:DimDynamic.DYNAMIC")
_Source = _need("torch._dynamo.source:ConstantSource")
_FakeTensorMode = _need("torch._subclasses.fake_tensor:FakeTensorMode")
_ValueRanges = _need("torch.utils._sympy.value_ranges:ValueRanges")
_INFINITY = _need("torch.utils._sympy.numbers:int_oo")
_DECOMPOSITIONS = _need("torch._decomp:decomposition_table")
_configured = _need("torch.fx.experimental._config:patch")
_dynamo_configured = _need("torch._dynamo.config:patch")
_without_backends = _need("torch.export._trace:_ignore_backend_decomps")
_exporting = _need("torch._export.utils:_compiling_state_context")
_SymbolicIndexing = _need("torch._export.non_strict_utils:_NonStrictTorchFunctionHandler")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE_LOG = logging.getLogger(_FakeTensorMode.__module__)
_aten = torch.ops.aten
_RECURRENT_OPS = (_aten.lstm.input, _aten.gru.input)  # ONNX has these, so none is taken apart


def fake_mode_of(environment: Any) -> Any:
    mode = _FakeTensorMode(shape_env=environment, allow_fallback_kernels=False)
    mode.cache_enabled = False  # for the reason in `general_sizes`
    return mode


def new_size(environment: Any, name: str, example: int) -> torch.SymInt:
    """A size of at least 1. PyTorch's own would be taken for at least 2, with no guard."""
    symbol = environment.create_symbol(example, _Source(name), _DYNAMIC)
    environment.var_to_range[symbol] = _ValueRanges(1, _INFINITY)
    return environment.create_symintnode(symbol, hint=example)


def is_settled(environment: Any, condition: Any) -> bool:
    """Whether the ranges of its symbols decide it."""
    return environment._maybe_evaluate_static(condition) is not None


def note_replacement(environment: Any) -> None:
    """Have every symbolic number ask `environment.replace` again."""
    environment._replacements_version_counter += 1


def first_symbol(size: torch.SymInt) -> Any:
    """The symbol that an input's size began as, which guards name even once it is replaced."""
    return size.node._expr


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_composite(op: Any) -> bool:
    return op._can_decompose()


@contextmanager
def general_sizes() -> Iterator[None]:
    """Have ops work out their results' shapes by the way that holds for any size."""
    with ExitStack() as stack:
        stack.enter_context(_configured(backed_size_oblivious=True))
        stack.enter_context(_without_backends())
        # It would log each op that fails at a size that is only being tried.
        stack.callback(setattr, _FAKE_LOG, "disabled", _FAKE_LOG.disabled)
        _FAKE_LOG.disabled = True
        # A cached view is rebuilt with questions about strides, which would pass for conditions.
        stack.enter_context(_dynamo_configured(fake_tensor_cache_enabled=False))
        for op in _RECURRENT_OPS:
            # An op's kernels are cached by key, and no other export may find ours.
            stack.callback(op._dispatch_cache.clear)
            stack.callback(op.py_kernels.update, dict(op.py_kernels))
            stack.callback(op.py_kernels.clear)
            stack.callback(_DECOMPOSITIONS.__setitem__, op, _DECOMPOSITIONS[op])
            op.py_kernels[_COMPOSITE] = _DECOMPOSITIONS[op] = _recurrent_shapes
            op._dispatch_cache.clear()
        yield


def _recurrent_shapes(x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch's own loops over the steps, and so fixes their number."""
    states, is_bidirectional = state if isinstance(state, list | tuple) else [state], rest[5]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    # Time comes first in memory, also with `batch_first`.
    steps = x.transpose(0, 1) if rest[6] else x
    result = x.new_empty(*steps.shape[:2], width)
    finals = (part.new_empty(part.shape) for part in states)
    return result.transpose(0, 1) if rest[6] else result, *finals


@contextmanager
def as_in_export() -> Iterator[None]:
    """Libraries then skip their shortcuts for particular data, as Hugging Face's masks do."""
    with _exporting(), _SymbolicIndexing():
        yield
