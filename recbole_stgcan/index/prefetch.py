"""Software prefetching for kernels. On a large log, their run time is mostly the latency of scattered reads."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


@intrinsic
def prefetch_row(_typing_context: Any, array: Any, index: Any) -> Any:
    """In a kernel, start loading the first cache line of `array[index]`. An `index` out of bounds has no effect."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        structure = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(structure.strides, 0))
        address = cgutils.pointer_add(builder, structure.data, offset, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # a read, into every level of data cache
        return context.get_dummy_value()

    return types.void(array, types.intp), generate_code
