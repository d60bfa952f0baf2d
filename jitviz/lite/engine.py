"""ONNX Runtime sessions whose weights come from memory, and whose errors carry handles."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitviz.errors import BackendError, UsageError, require
from jitviz.lite import values
from jitviz.lite.manifest import Port

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

# Of ONNX Runtime: a name, or a name and its options.
Provider = str | tuple[str, Mapping[str, object]]
Providers = str | Sequence[Provider]

_SILENT = 4  # failures reach the caller as exceptions
# Two would spread int8 to ops that were left in fp32. One removes even a dropout that is on.
_DISABLED = ("QDQPropagationTransformer", "WeightBiasQuantization", "EliminateDropout")
_FAILED_NODE = re.compile(r"Name:'(.*?)'|node with name '(.*?)'")
# A lowered node is named after a handle, and a fused one mostly after one of its parts.
NODE_NAME = re.compile(r"h\d+_\d+")


def session_options(threads: int | None = None) -> "SessionOptions":
    """With `threads` left out, OMP_NUM_THREADS limits a session as it limits NumPy."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _SILENT
    # The level above changes layouts and renames every value, and so loses the handles.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    limit = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(limit) if limit.isdigit() else 0)
    # Without VNNI, kernels saturate on signed weights, which older and imported models hold.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # No model may name a file for the session to read.
    weights_folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(weights_folder, os.devnull)
    return options


def checked_providers(providers: Providers | None) -> list[Provider]:
    """ONNX Runtime itself would pass over an unknown provider."""
    chosen: list[Provider] = [providers] if isinstance(providers, str) else list(providers or ())
    available = require("onnxruntime", "onnx").get_available_providers()
    for provider in chosen:
        name = provider[0] if isinstance(provider, tuple) else provider
        if name not in available:
            offered = ", ".join(available)
            raise UsageError(f"this ONNX Runtime has no provider {name!r}; it has {offered}")
    return chosen or ["CPUExecutionProvider"]


def _require_loaded(providers: list[Provider], loaded: Sequence[str]) -> None:
    """Where a provider's libraries do not load, ONNX Runtime only logs it, and uses the CPU."""
    for name in (
        provider[0] if isinstance(provider, tuple) else provider for provider in providers
    ):
        if name not in loaded:
            raise UsageError(
                f"ONNX Runtime could not start {name}, and would have run on {', '.join(loaded)} "
                "instead. Its log has the cause, which is mostly a missing or mismatched library "
                "such as CUDA or cuDNN. To run on the CPU, leave it out of providers."
            )


class Engine:
    """One session. `handles` gives those of each node, by name."""

    def __init__(
        self,
        model: bytes,
        weights: Mapping[str, np.ndarray],
        handles: Mapping[str, Sequence[int]],
        options: "SessionOptions",
        providers: list[Provider],
    ) -> None:
        runtime = require("onnxruntime", "onnx")
        self.handles = dict(handles)
        self._quietly = runtime.RunOptions()
        self._quietly.log_severity_level = _SILENT
        try:
            # The session copies them, but only once it is being made.
            arrays = list(map(values.ort_value, weights.values()))
            options.add_external_initializers(list(weights), arrays)
            self.session = runtime.InferenceSession(
                model, options, providers, enable_fallback=False, disabled_optimizers=_DISABLED
            )
        except Exception as error:
            raise self._failure(error) from error
        _require_loaded(providers, self.session.get_providers())
        self._small = values.small_outputs(self.session)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return values.run(self.session, names, feeds, self._small, self._quietly)
        except Exception as error:
            raise self._failure(error) from error

    def call(
        self, inputs: Sequence[Port], outputs: Sequence[Port], arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Run with the caller's dtypes. No two results share memory."""
        feeds = feeds_for(inputs, arrays)
        names = list(dict.fromkeys(port.name for port in outputs))
        found = dict(zip(names, self.run(names, feeds), strict=True))
        unused = set(names)
        results = []
        for port in outputs:
            item = found[port.name] if port.name in unused else copy.deepcopy(found[port.name])
            results.append(values.converted(item, port.dtype))
            unused.discard(port.name)
        return results

    def _failure(self, error: Exception) -> BackendError:
        text = str(error).strip()
        names = [first or second for first, second in _FAILED_NODE.findall(text)]
        names.reverse()  # an op in a body is named after the ops around it
        known = [name for name in [*names, *NODE_NAME.findall(text)] if name in self.handles]
        return BackendError(f"ONNX Runtime failed: {text}", self.handles[known[0]] if known else ())


def feeds_for(inputs: Sequence[Port], arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    pairs = zip(inputs, arrays, strict=True)
    return {port.name: values.converted(array, port.model_dtype) for port, array in pairs}
