"""A float32 SIMD vector type for numba kernels, which LLVM maps onto the CPU's registers.

numba vectorises simple loops, but cannot keep a tile of accumulators in registers across a loop.
Every `index` is a flat offset into a C-contiguous array of any shape, and is not bounds-checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

SimdVector = Any  # The type exists only in compiled code.

# float32 lanes per register. numba's cache key includes the same CPU features.
REGISTER_LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
TRANSPOSE_BLOCK_SIZE = 8

_INT = ir.IntType(32)
_simd_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic(prefer_literal=True)


class _SimdType(types.Type):
    def __init__(self, width: int) -> None:
        self.vector = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"SimdVector{width}")


@register_model(_SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, simd_type: _SimdType) -> None:
        super().__init__(manager, simd_type, simd_type.vector)  # type: ignore[no-untyped-call]


@_simd_intrinsic
def zeros(_: Any, width: Any) -> Any:
    """Return a vector of `width` zeros."""
    simd_type = _SimdType(width.literal_value)
    return simd_type(width), lambda *_: simd_type.vector(None)


@_simd_intrinsic
def load(_: Any, width: Any, array: Any, index: Any, count: Any) -> Any:
    """Load `width` lanes from `array` at `index`. Lanes from `count` on are zero and are not read."""
    simd_type = _SimdType(width.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_address(context, builder, array, values[1], values[2], simd_type)
        result = cgutils.alloca_once(builder, simd_type.vector)
        with _branch_on_full_vector(builder, simd_type, values[3]) as (full_vector, partial_vector):
            with full_vector:
                builder.store(builder.load(address, align=4), result)
            with partial_vector:
                arguments = (
                    address,
                    _INT(4),
                    _make_prefix_mask(builder, simd_type, values[3]),
                    simd_type.vector(None),
                )
                builder.store(
                    _call_llvm(builder, "masked.load", simd_type, simd_type.vector, *arguments), result
                )
        return builder.load(result)

    return simd_type(width, array, types.int64, types.int64), generate_code


@_simd_intrinsic
def store(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` lanes of `vector` in `array` at `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_address(context, builder, array, values[0], values[1], vector)
        with _branch_on_full_vector(builder, vector, values[2]) as (full_vector, partial_vector):
            with full_vector:
                builder.store(values[3], address, align=4)
            with partial_vector:
                arguments = values[3], address, _INT(4), _make_prefix_mask(builder, vector, values[2])
                _call_llvm(builder, "masked.store", vector, ir.VoidType(), *arguments)

    return types.void(array, types.int64, types.int64, vector), generate_code


@_simd_intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend`. `first` and `addend` may be scalars."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = (_broadcast(builder, second, value) for value in values)
        return _call_llvm(builder, "fmuladd", second, second.vector, *vectors)

    first, addend = (operand if operand == second else types.float32 for operand in (first, addend))
    return second(first, second, addend), generate_code


@_simd_intrinsic
def where_positive(_: Any, condition: Any, vector: Any) -> Any:
    """Return `vector` with zeros where `condition <= 0`. NaN passes, as in torch's ReLU."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = vector.vector(None)
        return builder.select(builder.fcmp_ordered("<=", values[0], zero), zero, values[1])

    return vector(condition, vector), generate_code


@_simd_intrinsic
def vector_max(_: Any, first: Any, second: Any) -> Any:
    """Return the lane-wise maximum of `first` and `second`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values), *values)

    return first(first, second), generate_code


@_simd_intrinsic
def reduce_sum(_: Any, simd_type: Any) -> Any:
    """Return the sum of the lanes of the vector, added pairwise."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector,) = values
        while half := vector.type.count // 2:
            halves = (ir.VectorType(_INT, half)(list(range(start, start + half))) for start in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, operand) for operand in halves))
        return builder.extract_element(vector, _INT(0))

    return types.float32(simd_type), generate_code


@_simd_intrinsic
def transpose_block(
    _: Any,
    source: Any,
    source_index: Any,
    source_stride: Any,
    target: Any,
    target_index: Any,
    target_stride: Any,
) -> Any:
    """Transpose a square block of `TRANSPOSE_BLOCK_SIZE` from `source` into `target`.

    The block starts at `source_index` and `target_index`; the strides are the distances between its rows.
    """
    simd_type, half = _SimdType(TRANSPOSE_BLOCK_SIZE), TRANSPOSE_BLOCK_SIZE // 2
    pairs = [lane for first in range(TRANSPOSE_BLOCK_SIZE) for lane in (first, TRANSPOSE_BLOCK_SIZE + first)]
    interleave_masks = [
        ir.VectorType(_INT, TRANSPOSE_BLOCK_SIZE)(pairs[start : start + TRANSPOSE_BLOCK_SIZE])
        for start in (0, TRANSPOSE_BLOCK_SIZE)
    ]

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_row_addresses(array_type: Any, array: Any, first: Any, step: Any) -> list[Any]:
            offsets = (
                builder.add(first, builder.mul(step, step.type(row))) for row in range(TRANSPOSE_BLOCK_SIZE)
            )
            return [
                _get_address(context, builder, array_type, array, offset, simd_type) for offset in offsets
            ]

        rows = [builder.load(address, align=4) for address in get_row_addresses(source, *values[:3])]
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(rows[i], rows[half + i], mask)
                for i in range(half)
                for mask in interleave_masks
            ]
        for row, address in zip(rows, get_row_addresses(target, *values[3:]), strict=True):
            builder.store(row, address, align=4)

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), generate_code


def _get_address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, simd_type: _SimdType
) -> Any:
    assert array_type.layout == "C" and array_type.dtype == types.float32
    start = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [index]), simd_type.vector.as_pointer())


def _branch_on_full_vector(builder: Any, simd_type: _SimdType, count: Any) -> Any:
    """Branch on whether `count` fills the vector. Masked moves are slow on some CPUs."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(simd_type.vector.count)), likely=True)


def _make_prefix_mask(builder: Any, simd_type: _SimdType, count: Any) -> Any:
    lane_indices = ir.VectorType(_INT, simd_type.vector.count)(list(range(simd_type.vector.count)))
    return builder.icmp_signed("<", lane_indices, _broadcast(builder, simd_type, builder.trunc(count, _INT)))


def _broadcast(builder: Any, simd_type: _SimdType, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(ir.VectorType(value.type, simd_type.vector.count)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, simd_type.vector.count)(None))


def _call_llvm(builder: Any, name: str, simd_type: _SimdType, return_type: Any, *arguments: Any) -> Any:
    name = f"llvm.{name}.v{simd_type.vector.count}f32" + (".p0" if "masked" in name else "")
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)
