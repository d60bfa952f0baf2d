"""`backward=True` for PyTorch."""

from contextlib import ExitStack

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from jitviz.capture.interface import Gradients
from jitviz.dialects.torch import private
from jitviz.dialects.torch.capture.mode import RecordingMode
from jitviz.errors import UsageError
from jitviz.ir import PARAMETER, Array, Value
from jitviz.runtime.state.objects import replace_leaves


class _Differentiable(torch.autograd.Function):
    """The same memory with a history. Unlike a leaf that requires gradients, it can be written."""

    @staticmethod
    def forward(context: object, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return private.unlinked(tensor)

    @staticmethod
    def backward(context: object, *grads: torch.Tensor) -> tuple[None, None]:
        return None, None


class TorchGradients(Gradients):
    """It touches no `.grad`."""

    def __init__(self, mode: RecordingMode, settings: ExitStack) -> None:
        if torch.is_inference_mode_enabled():
            raise UsageError("backward=True cannot work under torch.inference_mode()")
        settings.enter_context(torch.enable_grad())
        self._mode = mode
        self._edges: dict[Value, GradientEdge] = {}
        self._substitutes: dict[int, torch.Tensor] = {}  # by the id of the original
        self._originals: dict[int, torch.Tensor] = {}  # by the id of the substitute

    def substitute(self, tensor: Array, value: Value) -> Array:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return tensor
        with private.modes_disabled():
            if not tensor.requires_grad:
                if id(tensor) not in self._substitutes:
                    made = _Differentiable.apply(torch.empty(0, requires_grad=True), tensor)
                    self._substitutes[id(tensor)], self._originals[id(made)] = made, tensor
                    self._mode.tensors.bind(made, value)
                tensor = self._substitutes[id(tensor)]
            self._edges[value] = get_gradient_edge(tensor)
        return tensor

    def record(self, outputs: list[Array], older: object) -> dict[str, torch.Tensor]:
        recorder = self._mode.recorder
        graph, tensors = recorder.graph, self._mode.tensors
        with private.modes_disabled():
            for node in map(graph.peek, graph.arrays):
                if node.op == PARAMETER and getattr(graph.arrays[node.id], "requires_grad", False):
                    self._edges[node.outputs[0]] = get_gradient_edge(graph.arrays[node.id])
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs or not self._edges:
            raise UsageError(
                "backward=True found nothing to differentiate: the result has no autograd "
                "history. Is it computed under torch.no_grad(), or from integers alone?"
            )
        seeds = []
        for output in outputs:
            with recorder.backward_of(graph.peek(tensors.value_of(output).node)):
                seeds.append(torch.ones_like(output))
        found = torch.autograd.grad(outputs, list(self._edges.values()), seeds, allow_unused=True)
        if recorder.state.stage == 0:  # the pass ran no op, as for `x + 1`
            recorder.state.begin_backward()
        gradients = {}
        for value, gradient in zip(self._edges, found, strict=True):
            node = graph.peek(value.node)
            if gradient is None:
                dtype = getattr(torch, value.type.dtype)
                with recorder.backward_of(node):
                    gradient = torch.zeros(value.type.shape, dtype=dtype, device=value.type.device)
            gradients[node.label or f"node {node.id}"] = gradient
        self._mode.backward.note_outputs(list(self._edges))
        return gradients

    def original_of(self, obj: object) -> object:
        return replace_leaves(obj, lambda leaf: self._originals.get(id(leaf), leaf), {})

    def detached(self, obj: object) -> object:
        """The result loses its history, which the gradients have used up."""
        return replace_leaves(obj, self._detached, {})

    def _detached(self, obj: object) -> object:
        obj = self._originals.get(id(obj), obj)
        return obj.detach() if isinstance(obj, torch.Tensor) and obj.grad_fn is not None else obj
