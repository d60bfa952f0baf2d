"""The ONNX dialect. Its arrays are NumPy's, and ONNX Runtime evaluates its ops one at a time.

An `onnx.*` node has its inputs as `args`, with None for one that is left out, and its attributes
as `kwargs`. The rest is in `node.imported`, a dict of:

- `opset`: the version of its domain;
- `outputs`: their names, with "" for one that is left out;
- `inputs`: how many of `args` are inputs. The others are what its subgraphs read from outside;
- `graphs`: for each subgraph, its attribute's name and the positions in `args` of what it reads
  from outside, which are its last inputs;
- `raw`: serialised attributes that no literal describes, such as an empty list.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from jitviz.dialects.numpy import NumpyDialect
from jitviz.dialects.onnx.kernels import Boxed, Kernel
from jitviz.dialects.onnx.model import to_model
from jitviz.ir import Node, Stats

__all__ = ["DIALECT", "Boxed", "to_model"]


class OnnxDialect(NumpyDialect):
    name = "onnx"

    def function(self, node: Node) -> Callable[..., Any]:
        return Kernel(node)

    def copy_together(self, arrays: Sequence[Any]) -> list[Any]:
        if isinstance(arrays[0], Boxed):
            return [Boxed(copy.deepcopy(item._data)) for item in arrays]
        return super().copy_together(arrays)

    def stats(self, array: Any) -> Stats | None:
        return None if isinstance(array, Boxed) else super().stats(array)


DIALECT = OnnxDialect()
