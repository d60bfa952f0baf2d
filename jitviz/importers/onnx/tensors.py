"""A model's tensors as NumPy arrays, wherever it keeps their data."""

import os
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from jitviz import container
from jitviz.errors import FormatError
from jitviz.importers.onnx.functions import subgraphs_of

# Shape inference reads tensors that hold shapes and axes, and none larger than this.
_MAX_SHAPE_ELEMENTS = 256
_ASIDE = "jitviz.aside"
_MEND = "To see the graph alone, use jv.load(path, weights=False)."


class TensorReader:
    """Without `weights` the large ones, and all in other files, are never read."""

    def __init__(self, folder: Path, weights: bool) -> None:
        self._folder = folder
        self._weights = weights
        self._aside: list[np.ndarray | None] = []

    def set_aside(self, graph: onnx.GraphProto) -> None:
        """Take the weights out of `graph`, so that shape inference need not copy them twice."""
        for node in graph.node:
            for body in subgraphs_of(node):
                self.set_aside(body)
        for tensor in graph.initializer:
            small = np.prod(tensor.dims) <= _MAX_SHAPE_ELEMENTS
            array = self.array(tensor) if small or self._weights else None
            if small and array is not None:
                if tensor.external_data:
                    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
                continue
            hollow = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            hollow.external_data.add(key=_ASIDE, value=str(len(self._aside)))
            hollow.data_location = TensorProto.EXTERNAL
            tensor.CopyFrom(hollow)
            self._aside.append(array)

    def array(self, tensor: TensorProto) -> np.ndarray | None:
        if tensor.data_location != TensorProto.EXTERNAL:
            return _to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if _ASIDE in entries:
            return self._aside[int(entries[_ASIDE])]
        if not self._weights:
            return None
        data = self._read(entries, tensor.name)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if dtype.type.__module__ == "numpy":  # the others may be packed. A proto holds only 2 GiB.
            return np.frombuffer(data, dtype.newbyteorder("<")).reshape(tuple(tensor.dims))
        return _to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))

    def dense(self, sparse: onnx.SparseTensorProto) -> np.ndarray | None:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        if values is None or indices is None:
            return None
        array = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array

    def _read(self, entries: dict[str, str], name: str) -> bytes:
        # ONNX's own reader refuses links, and Hugging Face's cache is made of them.
        location = PureWindowsPath(entries["location"])
        if location.anchor or ".." in location.parts:
            raise FormatError(
                f"the data of {name} is said to be in {entries['location']}, which is outside "
                f"the model's folder. {_MEND}"
            )
        path = self._folder.joinpath(*location.parts)
        if not path.is_file():
            raise FormatError(f"the model's weights are in {path}, which is missing. {_MEND}")
        with container.reading(path) as file:
            size, offset = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise FormatError(
                    f"{path} is truncated: it has {size:,} bytes, and {name} ends at "
                    f"{offset + length:,}. {_MEND}"
                )
            file.seek(offset)
            return file.read(length)


def _to_array(tensor: TensorProto) -> np.ndarray:
    array = numpy_helper.to_array(tensor)
    return array.astype(str) if array.dtype.hasobject else array
