"""The decorators that compile and cache kernels.

Only this module, `references`, `prefetch` and `layers.kernels.simd` use Numba's internals.
"""

import gc
import logging
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import caching, codegen, compiler, types

logger = logging.getLogger(__name__)

# Kernels allocate nothing, so reference counting (`_nrt`) is off: it would take most of their run time.
_OPTIONS = {"fastmath": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SOURCE_PATTERNS = (
    "index/*.py",
    "features/*.py",
    "candidates/*.py",
    "discovery/*.py",
    "layers/kernels/*.py",
    "data/units.py",
    "data/arrays.py",
)


def inline_jit(function: Callable[..., Any], **options: bool) -> Any:
    """Compile a kernel that is inlined into other kernels and cannot be called from Python.

    Args:
        function: The Python source of the kernel.
        **options: Overrides of the Numba options.

    Returns:
        A Numba dispatcher, whose `py_func` is `function`.
    """
    return _compile_callee(function, _widen_scalar, forceinline=True, pipeline_class=_InlineCompiler, **options)


def subroutine_jit(function: Callable[..., Any]) -> Any:
    """Compile a large kernel that other kernels call in many places. One version serves all matrix layouts."""

    def widen_type(type_: Any) -> Any:
        return type_.copy(layout="A") if getattr(type_, "ndim", 0) > 1 else _widen_scalar(type_)

    return _compile_callee(function, widen_type, forceinline=False, pipeline_class=_SubroutineCompiler)


def _compile_callee(function: Callable[..., Any], widen_type: Callable[[Any], Any], **options: Any) -> Any:
    """Return the dispatcher of a kernel that only kernels call, and that converts its arguments with `widen_type`."""
    dispatcher = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS | options)
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: get_call_template(
        tuple(map(widen_type, arguments)), keywords
    )
    return dispatcher


def _widen_scalar(type_: Any) -> Any:
    """Return the type to compile for. Otherwise Numba compiles a kernel for each literal and each integer width."""
    if isinstance(type_, types.Boolean):
        return types.boolean
    return types.int64 if isinstance(type_, types.Integer) else type_


def cached_jit(function: Callable[..., None], **options: Any) -> Callable[..., None]:
    """Compile an entry point on its first call, and cache the machine code on disk.

    Args:
        function: The Python source of the kernel, which writes its results into its arguments.
        **options: Overrides of the Numba options.

    Returns:
        A function that runs the kernel without the GIL.
    """
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS | {"pipeline_class": _EntryCompiler} | options)
    with suppress(RuntimeError):  # Numba found no writable cache directory.
        dispatcher._cache = _KernelCache(function)

    @wraps(function)
    def call_kernel(*arguments: object) -> None:
        if dispatcher.overloads:
            return dispatcher(*arguments)
        if isinstance(dispatcher._cache, caching.NullCache):
            _warn_once("Compiling the Numba kernels. To cache them, set NUMBA_CACHE_DIR to a writable directory.")
        was_collecting = gc.isenabled()
        gc.disable()  # The compiler allocates millions of objects, which the collector would scan repeatedly.
        try:
            return dispatcher(*arguments)
        finally:
            if was_collecting:
                gc.enable()

    return call_kernel


def compact_cached_jit(function: Callable[..., None]) -> Callable[..., None]:
    """Apply `cached_jit` to an entry point that consists of many short loops."""
    return cached_jit(function, pipeline_class=_CompactCompiler)


# Without fast math, equal inputs give bit-identical distances at every call site, so that ties are exact.
exact_inline_jit = partial(inline_jit, fastmath=False)
exact_cached_jit = partial(cached_jit, fastmath=False)


class _EntryLibrary(codegen.JITCodeLibrary):
    """The LLVM module of an entry point, which is optimized once, after its callees are linked in."""

    def _optimize_functions(self, module: Any) -> None:
        # Promoting variables to registers shrinks the IR before it is inlined. Other passes would only run twice.
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(function, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        # The base method runs a second pipeline before this one, to prune reference counting.
        passes, pass_builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, pass_builder)


class _CompactLibrary(_EntryLibrary):
    """An entry point whose loops are vectorized but not unrolled, which suits short loops and compiles faster."""

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.loop_unrolling = options.loop_interleaving = options.slp_vectorization = False
        pass_builder = llvm.create_pass_builder(self._codegen._tm, options)
        pass_builder.getModulePassManager().run(self._final_module, pass_builder)


class _InlineLibrary(_EntryLibrary):
    """LLVM IR that is only linked into its callers, which optimize it and generate its machine code.

    By default Numba does both for every function, and then again for every caller up to the entry point.
    """

    codegen = SimpleNamespace(set_env=lambda *_: None)  # There is no machine code to hold the environment pointer.

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _SubroutineLibrary(_InlineLibrary):
    """LLVM IR that is linked into its callers, but not inlined."""

    def _optimize_functions(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.add_function_attribute("noinline")
        super()._optimize_functions(module)


class _EntryCompiler(compiler.Compiler):
    """Numba's default pipeline, with a `library_class` as its output."""

    library_class: type = _EntryLibrary

    def define_pipelines(self) -> list:
        self.state.library = self.library_class(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()
        return super().define_pipelines()


class _InlineCompiler(_EntryCompiler):
    """The pipeline of `inline_jit`."""

    library_class = _InlineLibrary


class _SubroutineCompiler(_EntryCompiler):
    """The pipeline of `subroutine_jit`."""

    library_class = _SubroutineLibrary


class _CompactCompiler(_EntryCompiler):
    """The pipeline of `compact_cached_jit`."""

    library_class = _CompactLibrary


class _KernelCache(caching.FunctionCache):
    """A disk cache keyed by the source of all kernels. Numba's own key ignores the files of a function's callees."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        name = f"{function.__name__}-{_compute_source_checksum():x}.{sys.implementation.cache_tag}"
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, name, source_stamp=None)

    def load_overload(self, signature: tuple, target_context: Any) -> Any:
        # The base method first imports all of Numba's implementations and SciPy, which only the compiler needs.
        if (result := self._load_overload(signature, target_context)) is None:
            _warn_once("Compiling Numba kernels, which can take 10 seconds. Each is compiled once, and then cached.")
        return result

    def save_overload(self, signature: tuple, result: Any) -> None:
        with suppress(OSError):  # The compiled kernel still runs if the disk is full.
            super().save_overload(signature, result)


@cache
def _compute_source_checksum() -> int:
    """Return the CRC-32 of the kernels' source, without docstrings, comments and blank lines."""
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in Path(__file__).parents[1].glob(pattern))
    code = re.sub(rb'(?s)""".*?"""|#[^\n]*', b"", b"".join(path.read_bytes() for path in paths))
    return zlib.crc32(b"\n".join(filter(None, map(bytes.rstrip, code.splitlines()))))


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
