"""Decoding of glTF's accessors: strided, quantized, sparse, or compressed with meshopt or Draco."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import MAX_VERTEX_COUNT, check_decompressed_size
from shapenas.readers.scenes.gltf_container import Json, load_buffer

MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")

_COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_MAX_VALUES_PER_BYTE = 16
_MIN_VALUE_BUDGET = 20_000_000


class AccessorReader:
    """Reads the accessors of `document`, a file of `file_size` bytes whose GLB chunk is `binary_chunk`."""

    def __init__(self, document: Json, binary_chunk: memoryview, file_size: int) -> None:
        self._document, self._binary_chunk, self._file_size = document, binary_chunk, file_size
        self._buffers: dict[int, memoryview] = {}
        self._views: dict[int, memoryview] = {}
        self._decompressed_bytes = self._value_count = 0

    def read(self, index: int) -> NDArray[Any]:
        """Return the values (count, components) of accessor `index`, scaled if it is normalized."""
        accessor = self._document["accessors"][index]
        dtype, count = np.dtype(_COMPONENT_TYPES[accessor["componentType"]]), accessor["count"]
        shape = (count, _COMPONENT_COUNTS[accessor["type"]])
        values = self._read_array(accessor, shape, dtype) if "bufferView" in accessor else None
        self.count_values(math.prod(shape))
        if values is None:
            values = np.zeros(shape, dtype)
        if (sparse := accessor.get("sparse")) is not None:
            index_type = np.dtype(_COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = self._read_array(sparse["indices"], (sparse["count"], 1), index_type)[:, 0]
            values = values.copy()
            values[rows] = self._read_array(sparse["values"], (sparse["count"], shape[1]), dtype)
        return self.normalize(index, values)

    def normalize(self, index: int, values: NDArray[Any]) -> NDArray[Any]:
        """Return the `values` of accessor `index` scaled to [-1, 1] or [0, 1], if it is marked normalized."""
        accessor = self._document["accessors"][index]
        dtype = np.dtype(_COMPONENT_TYPES[accessor["componentType"]])
        if accessor.get("normalized") and dtype.kind in "iu":
            values = np.maximum(values / np.iinfo(dtype).max, -1.0)
        return values

    def count_values(self, count: int) -> None:
        """Add `count` decoded values to the total. Accessors may overlap, so a small file can hold many."""
        self._value_count += count
        available_bytes = self._file_size + self._decompressed_bytes
        if count < 0 or self._value_count > _MAX_VALUES_PER_BYTE * available_bytes + _MIN_VALUE_BUDGET:
            raise ValueError("it counts far more values than it holds")

    def decode_draco(self, extension: Json, declared_count: int) -> Any:
        """Return DracoPy's result for the `extension` of a primitive with `declared_count` vertices."""
        import DracoPy

        self._count_decompressed_bytes(12 * min(declared_count, MAX_VERTEX_COUNT))
        try:
            return DracoPy.decode(self._get_view(extension["bufferView"]).tobytes())
        except (DracoPy.FileTypeException, DracoPy.EncodingFailedException) as error:
            raise ValueError(f"its Draco data cannot be decoded ({error})") from error

    def _read_array(self, source: Json, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
        view, offset = self._get_view(source["bufferView"]), source.get("byteOffset", 0)
        row_bytes = shape[1] * dtype.itemsize
        stride = self._document["bufferViews"][source["bufferView"]].get("byteStride") or row_bytes
        if (
            min(offset, shape[0]) < 0
            or stride < row_bytes
            or offset + (shape[0] - 1) * stride + row_bytes > len(view)
        ):
            raise ValueError("it is truncated: it is too short for the values that it counts")
        return np.ndarray(shape, dtype, view, offset, (stride, dtype.itemsize))

    def _get_view(self, index: int) -> memoryview:
        if index not in self._views:
            view = self._document["bufferViews"][index]
            extensions = view.get("extensions", {})
            compressed = next((extensions[name] for name in MESHOPT_EXTENSIONS if name in extensions), None)
            self._views[index] = self._decode_meshopt(compressed) if compressed else self._slice_buffer(view)
        return self._views[index]

    def _slice_buffer(self, view: Json) -> memoryview:
        if (index := view["buffer"]) not in self._buffers:
            self._buffers[index] = load_buffer(self._document["buffers"][index], self._binary_chunk)
        return self._buffers[index][view.get("byteOffset", 0) :][: view["byteLength"]]

    def _decode_meshopt(self, view: Json) -> memoryview:
        import meshopt

        self._count_decompressed_bytes(view["count"] * view["byteStride"])
        filter_name = None if view.get("filter") == "NONE" else view.get("filter")
        decoded = meshopt.decode_gltf_buffer(
            self._slice_buffer(view).tobytes(), view["count"], view["byteStride"], view["mode"], filter_name
        )
        return memoryview(decoded.tobytes())

    def _count_decompressed_bytes(self, byte_count: int) -> None:
        self._decompressed_bytes += max(0, byte_count)
        check_decompressed_size(self._decompressed_bytes, self._file_size)
