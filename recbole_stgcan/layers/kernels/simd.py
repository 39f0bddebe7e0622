"""A vector of `VECTOR_WIDTH` float32 values as a Numba type. LLVM maps it to the registers of any CPU.

LLVM's automatic vectorization cannot keep a tile of a matrix product in registers, and is slow on short loops. These
intrinsics take one-dimensional arrays whose stride must be one element.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

VECTOR_WIDTH = 32
_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_ZEROS = ir.Constant(_VECTOR, None)
_ALIGNMENT = 4


class _VectorType(types.Type):
    """The Numba type of a vector."""


_VECTOR_TYPE = _VectorType("Float32Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `_VectorType` as one LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _build_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector whose elements all equal `value`."""
    vector = ir.Constant(ir.VectorType(value.type, VECTOR_WIDTH), None)
    first_index = ir.Constant(ir.VectorType(ir.IntType(32), VECTOR_WIDTH), None)
    return builder.shuffle_vector(builder.insert_element(vector, value, ir.IntType(32)(0)), vector, first_index)


def _build_call(builder: Any, name: str, return_type: Any, *arguments: Any, **flags: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, **flags)


def _build_access(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """For the arguments (array, start, stop), emit the pointer, the mask of the elements, and whether it is full."""
    array, start, stop = arguments[:3]
    data = context.make_array(signature.args[0])(context, builder, array).data
    count = builder.trunc(builder.sub(stop, start), ir.IntType(32))
    lanes = ir.Constant(ir.VectorType(count.type, VECTOR_WIDTH), list(range(VECTOR_WIDTH)))
    return (
        builder.bitcast(builder.gep(data, [start]), _VECTOR.as_pointer()),
        builder.icmp_signed("<", lanes, _build_broadcast(builder, count)),
        builder.icmp_signed(">=", count, count.type(VECTOR_WIDTH)),
    )


@intrinsic
def load_vector(_typing_context: Any, array: Any, start: Any, stop: Any) -> Any:
    """In a kernel, return the elements of `array` from `start` on, with zeros from `stop` on."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, mask, is_full = _build_access(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, _VECTOR)
        # Some CPUs have no masked instructions, so a full vector must not use them.
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(builder.load(pointer, align=_ALIGNMENT), result)
            with partial:
                name = f"llvm.masked.load.v{VECTOR_WIDTH}f32.p0"
                builder.store(
                    _build_call(builder, name, _VECTOR, pointer, ir.IntType(32)(_ALIGNMENT), mask, _ZEROS), result
                )
        return builder.load(result)

    return _VECTOR_TYPE(array, types.int64, types.int64), generate_code


@intrinsic
def store_vector(_typing_context: Any, array: Any, start: Any, stop: Any, vector: Any) -> Any:
    """In a kernel, write `vector` to `array` from `start` on, except for the elements from `stop` on."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, mask, is_full = _build_access(context, builder, signature, arguments)
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(arguments[3], pointer, align=_ALIGNMENT)
            with partial:
                name = f"llvm.masked.store.v{VECTOR_WIDTH}f32.p0"
                _build_call(builder, name, ir.VoidType(), arguments[3], pointer, ir.IntType(32)(_ALIGNMENT), mask)

    return types.void(array, types.int64, types.int64, vector), generate_code


@intrinsic
def broadcast_value(_typing_context: Any, value: Any) -> Any:
    """In a kernel, return a vector whose elements all equal `value`."""
    return _VECTOR_TYPE(types.float32), lambda _context, builder, _signature, values: _build_broadcast(builder, *values)


@intrinsic
def multiply_add(_typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    """In a kernel, return the elementwise `first * second + addend`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _build_call(builder, f"llvm.fmuladd.v{VECTOR_WIDTH}f32", _VECTOR, *arguments)

    return _VECTOR_TYPE(first, second, addend), generate_code


@intrinsic
def sum_elements(_typing_context: Any, vector: Any) -> Any:
    """In a kernel, return the sum of the elements of `vector`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{VECTOR_WIDTH}f32"
        return _build_call(builder, name, ir.FloatType(), ir.FloatType()(0), *arguments, fastmath=("fast",))

    return types.float32(vector), generate_code
