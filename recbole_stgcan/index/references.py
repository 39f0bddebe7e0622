"""Passing named tuples between kernels by reference.

Numba passes a named tuple by value, as seven scalars per array. For the index tuples, that made up half of the
compile time. After inlining, LLVM removes the indirection, so references cost nothing at run time.
"""

from typing import Any

from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model


class _ReferenceType(types.Type):
    """The Numba type of a pointer to a named tuple."""

    def __init__(self, tuple_type: Any) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"Reference({tuple_type})")


@intrinsic
def make_reference(_typing_context: Any, named_tuple: Any) -> Any:
    """In a kernel, return a read-only reference to `named_tuple`, which is valid until that kernel returns."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _ReferenceType(named_tuple)(named_tuple), generate_code


@register_model(_ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference_type: _ReferenceType) -> None:
        super().__init__(
            manager, reference_type, manager.lookup(reference_type.tuple_type).get_value_type().as_pointer()
        )


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = _ReferenceType

    def generic_resolve(self, reference_type: _ReferenceType, name: str) -> types.Type:
        return reference_type.tuple_type[reference_type.tuple_type.fields.index(name)]


@lower_getattr_generic(_ReferenceType)
def _load_field(_context: Any, builder: Any, reference_type: _ReferenceType, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference_type.tuple_type.fields.index(name)))
