"""SIMD vectors as a Numba type, and the decorators that compile kernels.

A `Vector` has a compile-time number of lanes, which may exceed a hardware register, so a kernel can hold all labels
of a pixel in registers. It is lowered to an array of equal LLVM vectors, called chunks. Only portable LLVM operations
are used, so the same source compiles to AVX2, AVX-512 and NEON. A kernel is specialized for each combination of
dtypes and `VectorWidth`.

Vectors support `+ - * /` and `== != < >`. A scalar operand is broadcast, and a comparison returns a boolean vector.
Functions marked `@intrinsic` can be called only from compiled code, without their `typing_context` parameter.
"""

import logging
import operator
import os
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, compiler_lock, datamodel, imputils
from numba.core.codegen import get_host_cpu_features
from numba.extending import NativeValue, intrinsic, models, overload, register_model, unbox

from densedisp_edge.cpu.kernel_cache import compute_source_digest, remove_superseded_files

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)

Vector: TypeAlias = Any  # exists only in compiled code

# Kernels never allocate, so reference counting, which uses slow atomic instructions, is disabled.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
# The decorator for a helper that is called only from kernels, and is always inlined.
inlined: Callable[[Callable], Any] = njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)

CACHE_LINE_BYTES = 64
NATIVE_FLOAT_LANES = 16 if "+avx512f" in get_host_cpu_features() else 8  # one register on x86, two on Arm
_INT32 = ir.IntType(32)

if hasattr(os, "register_at_fork"):
    # A fork waits for another thread's compilation. Otherwise the child would inherit Numba's lock, held forever.
    os.register_at_fork(
        before=compiler_lock.global_compiler_lock.acquire,
        after_in_parent=compiler_lock.global_compiler_lock.release,
        after_in_child=compiler_lock.global_compiler_lock.release,
    )


def kernel(function: Callable) -> Any:
    """Decorate a function that Python calls: compile it on first use, and cache the machine code on disk.

    A kernel releases the GIL, cannot allocate arrays and does not check bounds. An edit to any source that can be
    compiled into it invalidates its cache; see `kernel_cache`.
    """
    digest = compute_source_digest(Path(function.__code__.co_filename).parent)
    function.__qualname__ += f"_{digest}"  # Numba derives the names of the cache files from this
    try:
        dispatcher = njit(cache=True, **_JIT_OPTIONS)(function)
    except RuntimeError:  # neither the package directory nor the user's cache directory is writable
        _warn_once(
            "Kernels cannot be cached, so each start compiles them. Set NUMBA_CACHE_DIR to a writable directory."
        )
        return njit(**_JIT_OPTIONS)(function)
    remove_superseded_files(Path(dispatcher.stats.cache_path), digest)
    return dispatcher


def overridable(default: Callable) -> Any:
    """Decorate a kernel helper that is dispatched at compile time on the class of its first argument.

    That argument is a NamedTuple. If its class has a method with the name of `default`, that method is inlined;
    otherwise `default` is.
    """
    name, compile_once = default.__name__, cache(inlined)

    def stub(instance: Any, *arguments: Any) -> Any:
        raise TypeError(f"{name} can be called only from compiled code")

    @overload(stub, jit_options={"forceinline": True, **_JIT_OPTIONS})
    def select_implementation(instance: Any, *arguments: Any) -> Any:
        method = compile_once(getattr(instance.instance_class, name, default))

        def call_method(instance: Any, *arguments: Any) -> Any:
            return method(instance, *arguments)

        call_method.__qualname__ = name
        return call_method

    return stub


class _WidthType(types.Dummy):
    """The Numba type of a `VectorWidth`. It has no run-time value."""

    def __init__(self, lane_count: int, spans_axis: bool) -> None:
        self.lane_count, self.spans_axis = lane_count, spans_axis
        super().__init__(f"{'Axis' if spans_axis else 'Block'}Width{lane_count}")


class _VectorType(types.Type):
    """The Numba type of a `Vector`: `lane_count` elements of `dtype`, in LLVM vectors of `chunk_size` elements."""

    def __init__(self, dtype: Any, lane_count: int, chunk_size: int = 0) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        self.is_float = isinstance(dtype, types.Float)
        # Across basic blocks, LLVM scalarizes a vector unless its length is a power of two. `n & -n` is the largest
        # power of two that divides n.
        self.chunk_size = chunk_size or (lane_count & -lane_count if lane_count % 8 == 0 else lane_count)
        super().__init__(f"Vector{lane_count}x{dtype}by{self.chunk_size}")


class VectorWidth:
    """A kernel argument that carries a lane count in its Numba type. `get_vector_width` returns cached instances.

    Args:
        lane_count: Number of lanes in each vector.
        spans_axis: Whether one vector covers the whole last axis of an array, rather than one block of it.
    """

    def __init__(self, lane_count: int, spans_axis: bool = True) -> None:
        self.lane_count = lane_count
        self._numba_type_ = _WidthType(lane_count, spans_axis)


get_vector_width = cache(VectorWidth)
register_model(_WidthType)(models.OpaqueModel)


@unbox(_WidthType)
def _unbox_width(width_type: Any, value: Any, unbox_context: Any) -> Any:
    return NativeValue(unbox_context.context.get_dummy_value())


@imputils.lower_constant(_WidthType)
def _lower_constant_width(context: Any, builder: Any, width_type: Any, value: Any) -> Any:
    return context.get_dummy_value()


@intrinsic
def _get_block_range(typing_context: Any, length: Any, width: Any) -> Any:
    """Return the stop and step of a loop over blocks. Both are constants if `width` spans the axis."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        step = context.get_constant(types.intp, width.lane_count)
        return context.make_tuple(builder, signature.return_type, [step if width.spans_axis else arguments[0], step])

    return types.UniTuple(types.intp, 2)(types.intp, width), codegen


@inlined
def iterate_blocks(array: Any, width: VectorWidth) -> range:
    """Return the start index of each vector along the last axis. If `width` spans the axis, the loop is eliminated."""
    stop, step = _get_block_range(array.shape[-1], width)
    return range(0, stop, step)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        chunk_type = ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.chunk_size)

        super().__init__(
            manager, vector_type, ir.ArrayType(chunk_type, vector_type.lane_count // vector_type.chunk_size)
        )


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(indices)), list(indices)))


def _unpack_chunks(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> list[Any]:
    """Return the chunks of a vector, or those of a scalar that is broadcast to `vector_type`."""
    if isinstance(value_type, _VectorType):
        return cgutils.unpack_tuple(builder, value)
    array_type = context.get_value_type(vector_type)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    chunk = builder.insert_element(ir.Constant(array_type.element, ir.Undefined), scalar, _INT32(0))
    return [_emit_shuffle(builder, chunk, chunk, [0] * vector_type.chunk_size)] * array_type.count


def _map_chunks(
    vector_type: _VectorType, emit: Callable[..., Any], operands: slice = slice(None)
) -> Callable[..., Any]:
    """Return a codegen function that applies `emit(builder, *chunks)` to corresponding chunks of the operands.

    `operands` selects among the intrinsic's arguments. Scalars among them are broadcast to `vector_type`.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operand_chunks = (
            _unpack_chunks(context, builder, value, value_type, vector_type)
            for value, value_type in zip(arguments[operands], signature.args[operands], strict=True)
        )
        return cgutils.pack_array(builder, [emit(builder, *chunks) for chunks in zip(*operand_chunks, strict=True)])

    return codegen


def _call_llvm_intrinsic(
    builder: Any, name: str, vector_type: _VectorType, return_type: Any, arguments: Sequence[Any], **options: Any
) -> Any:
    suffix = f"v{vector_type.chunk_size}{'f' if vector_type.is_float else 'i'}{vector_type.dtype.bitwidth}"
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments, **options)


def _emit_pointers(
    context: Any, builder: Any, signature: Any, arguments: Any, vector_type: _VectorType, lane_step: int
) -> list[Any]:
    """Return a chunk pointer to every `lane_step`th lane of the vector at `array[index]`, the first two arguments."""
    array_type, index_types = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    typed_indices = zip(cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True)
    indices = [context.cast(builder, index, index_type, types.intp) for index, index_type in typed_indices]
    indices += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(indices))
    base_pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    pointer_type = context.get_value_type(vector_type).element.as_pointer()
    return [
        builder.bitcast(builder.gep(base_pointer, [_INT32(lane)]), pointer_type)
        for lane in range(0, vector_type.lane_count, lane_step)
    ]


def _create_load(stride: float) -> Any:
    """Return an intrinsic `(array, index, width)` whose lane `l` is element `int(l * stride)` from `array[index]`.

    `index` is a tuple, in which omitted trailing indices are 0. The last axis must be contiguous, and bounds are not
    checked.
    """

    @intrinsic
    def load_vector(typing_context: Any, array: Any, index: Any, width: Any) -> Any:
        vector_type = _VectorType(array.dtype, width.lane_count)
        stored_type = _VectorType(array.dtype, int(width.lane_count * stride), int(vector_type.chunk_size * stride))

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = _emit_pointers(context, builder, signature, arguments, stored_type, stored_type.chunk_size)
            chunk_type = context.get_value_type(stored_type).element
            chunks = [builder.load(pointer, align=1, typ=chunk_type) for pointer in pointers]
            if stride != 1:
                indices = [int(lane * stride) for lane in range(vector_type.chunk_size)]
                chunks = [_emit_shuffle(builder, chunk, chunk, indices) for chunk in chunks]
            return cgutils.pack_array(builder, chunks)

        return vector_type(array, index, width), codegen

    return load_vector


load = _create_load(1)  # consecutive elements
load_even = _create_load(2)  # every second element
load_doubled = _create_load(0.5)  # each element twice


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector`, which has the dtype of `array`, from `array[index]` on. `index` is as for `load`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = _emit_pointers(context, builder, signature, arguments, vector, vector.chunk_size)
        for chunk, pointer in zip(cgutils.unpack_tuple(builder, arguments[2]), pointers, strict=True):
            builder.store(chunk, pointer, align=1)

    return (types.void(array, index, vector), codegen) if array.dtype == vector.dtype else None


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any, width: Any) -> Any:
    """Prefetch the cache lines that `load` would read. An out-of-bounds `index` is safe."""
    vector_type = _VectorType(array.dtype, width.lane_count)
    lanes_per_line = 8 * CACHE_LINE_BYTES // array.dtype.bitwidth

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for pointer in _emit_pointers(context, builder, signature, arguments, vector_type, lanes_per_line):
            # The constants select a read, the highest locality and the data cache.
            builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index, width), codegen


@intrinsic
def lane_indices(typing_context: Any, array: Any, width: Any) -> Any:
    """Return the vector 0, 1, 2, ... in the dtype of `array`."""
    vector_type = _VectorType(array.dtype, width.lane_count)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chunk_type, size = context.get_value_type(vector_type).element, vector_type.chunk_size
        return cgutils.pack_array(
            builder, [chunk_type(list(range(start, start + size))) for start in range(0, width.lane_count, size)]
        )

    return vector_type(array, width), codegen


@intrinsic
def broadcast(typing_context: Any, array: Any, value: Any, width: Any) -> Any:
    """Return a vector with the scalar `value` in every lane, in the dtype of `array`."""
    vector_type = _VectorType(array.dtype, width.lane_count)
    return vector_type(array, value, width), _map_chunks(vector_type, lambda builder, chunk: chunk, slice(1, 2))


def _create_binary_operation(emit: Callable[..., Any], result_dtype: Any = None) -> Any:
    """Return an elementwise intrinsic from `emit(vector_type, builder, first, second)`. One operand may be a scalar."""

    @intrinsic
    def apply_elementwise(typing_context: Any, first: Any, second: Any) -> Any:
        vector_type = first if isinstance(first, _VectorType) else second
        result_type = _VectorType(result_dtype or vector_type.dtype, vector_type.lane_count)
        return result_type(first, second), _map_chunks(vector_type, partial(emit, vector_type))

    return apply_elementwise


def _emit_arithmetic(opcode: str, vector_type: _VectorType, builder: Any, first: Any, second: Any) -> Any:
    return getattr(builder, f"f{opcode}" if vector_type.is_float else opcode)(first, second)


def _emit_comparison(predicate: str, vector_type: _VectorType, builder: Any, first: Any, second: Any) -> Any:
    return (builder.fcmp_ordered if vector_type.is_float else builder.icmp_signed)(predicate, first, second)


def _emit_extremum(predicate: str, vector_type: _VectorType, builder: Any, first: Any, second: Any) -> Any:
    return builder.select(_emit_comparison(predicate, vector_type, builder, first, second), first, second)


# Elementwise. If either operand is NaN, the result is the second operand.
minimum = _create_binary_operation(partial(_emit_extremum, "<"))
maximum = _create_binary_operation(partial(_emit_extremum, ">"))


def _overload_operator(name: str, operation: Any) -> None:
    @overload(getattr(operator, name), jit_options={"forceinline": True})
    def select_implementation(first: Any, second: Any) -> Any:
        def apply_operation(first: Any, second: Any) -> Any:
            return operation(first, second)

        return apply_operation if isinstance(first, _VectorType) or isinstance(second, _VectorType) else None


for _name, _opcode in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _overload_operator(_name, _create_binary_operation(partial(_emit_arithmetic, _opcode)))
for _name, _predicate in {"eq": "==", "ne": "!=", "gt": ">", "lt": "<"}.items():
    _overload_operator(_name, _create_binary_operation(partial(_emit_comparison, _predicate), types.boolean))


@intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select each lane from `if_true` or `if_false`, as `np.where` does. One of the two may be a scalar."""
    vector_type = if_true if isinstance(if_true, _VectorType) else if_false
    return vector_type(mask, if_true, if_false), _map_chunks(vector_type, ir.IRBuilder.select)


@intrinsic
def multiply_add(typing_context: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return `vector * factor + addend` for a float vector, fused if the processor has FMA."""

    return vector(vector, factor, addend), _map_chunks(
        vector, lambda builder, *chunks: _call_llvm_intrinsic(builder, "fmuladd", vector, chunks[0].type, chunks)
    )


@intrinsic(prefer_literal=True)
def shift_right(typing_context: Any, vector: Any, bit_count: Any) -> Any:
    """Return `floor(vector / 2**bit_count)` for an integer or float vector. `bit_count` is a compile-time constant."""

    def emit(builder: Any, chunk: Any) -> Any:
        if not vector.is_float:
            return builder.ashr(chunk, chunk.type([bit_count.literal_value] * vector.chunk_size))
        scaled = builder.fmul(chunk, chunk.type([0.5**bit_count.literal_value] * vector.chunk_size))
        return _call_llvm_intrinsic(builder, "floor", vector, chunk.type, [scaled])

    return vector(vector, bit_count), _map_chunks(vector, emit, slice(1))


def _create_lane_shift(offset: int) -> Any:
    """Return an intrinsic `(vector, fill_value)` whose lane `l` is the input lane `l + offset`, for offset -1 or 1."""

    @intrinsic
    def shift_lanes(typing_context: Any, vector: Any, fill_value: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            chunks = cgutils.unpack_tuple(builder, arguments[0])
            # The fill chunk is last, so it is both the chunk after the last one and the chunk at index -1.
            padded = [*chunks, _unpack_chunks(context, builder, arguments[1], fill_value, vector)[0]]
            indices = [(lane + offset) % (2 * vector.chunk_size) for lane in range(vector.chunk_size)]
            return cgutils.pack_array(
                builder,
                [_emit_shuffle(builder, chunk, padded[index + offset], indices) for index, chunk in enumerate(chunks)],
            )

        return vector(vector, fill_value), codegen

    return shift_lanes


shift_lanes_up = _create_lane_shift(-1)  # lane 0 receives `fill_value`
shift_lanes_down = _create_lane_shift(1)  # the last lane receives `fill_value`


def create_permutation(indices: Sequence[int]) -> Any:
    """Return an intrinsic `(vector)` whose lane `l` is the input lane `indices[l]`, for a power-of-two lane count."""

    @intrinsic
    def permute_lanes(typing_context: Any, vector: Any) -> Any:
        return vector(vector), _map_chunks(vector, lambda builder, chunk: _emit_shuffle(builder, chunk, chunk, indices))

    return permute_lanes


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """Return the vector `even[0], odd[0], even[1], odd[1], ...`, which has twice as many lanes."""
    indices = [lane // 2 + lane % 2 * even.chunk_size for lane in range(2 * even.chunk_size)]
    return _VectorType(even.dtype, 2 * even.lane_count)(even, odd), _map_chunks(
        even, partial(_emit_shuffle, indices=indices)
    )


@intrinsic
def extract_lane(typing_context: Any, vector: Any, index: Any) -> Any:
    """Return lane `index` of `vector` as a scalar. `index` need not be a constant."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stack_slot = cgutils.alloca_once(builder, arguments[0].type)
        builder.store(arguments[0], stack_slot)
        base_pointer = builder.bitcast(stack_slot, context.get_value_type(vector.dtype).as_pointer())
        return builder.load(builder.gep(base_pointer, [arguments[1]]))

    return vector.dtype(vector, types.intp), codegen


@intrinsic
def reduce_min(typing_context: Any, vector: Any) -> Any:
    """Return the minimum over the lanes of a signed integer vector, or of a float vector without NaN."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, flags = ("fmin", ("nnan", "nsz")) if vector.is_float else ("smin", ())
        chunk = reduce(partial(_emit_extremum, "<", vector, builder), cgutils.unpack_tuple(builder, arguments[0]))
        scalar_type = chunk.type.element
        value = _call_llvm_intrinsic(builder, f"vector.reduce.{name}", vector, scalar_type, [chunk], fastmath=flags)
        if vector.is_float:
            return value
        # Empty inline assembly stops LLVM from merging the reduction with a later broadcast into slower shuffles.
        return builder.asm(ir.FunctionType(scalar_type, [scalar_type]), "", "=r,0", [value], False)

    return vector.dtype(vector), codegen


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum over the lanes of a float vector. The compiler chooses the order of the additions."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chunk = reduce(builder.fadd, cgutils.unpack_tuple(builder, arguments[0]))
        return _call_llvm_intrinsic(
            builder,
            "vector.reduce.fadd",
            vector,
            chunk.type.element,
            [chunk.type.element(0.0), chunk],
            fastmath=("reassoc", "nsz"),
        )

    return vector.dtype(vector), codegen


def _create_mask_reduction(emit: Callable[[Any, Any], Any]) -> Any:
    """Return an intrinsic `(mask)` that packs a boolean vector into bits and returns `emit(builder, bits)` as int64."""

    @intrinsic
    def reduce_mask(typing_context: Any, mask: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            bits = ir.IntType(max(mask.lane_count, 64))(0)
            for index, chunk in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
                chunk_bits = builder.zext(builder.bitcast(chunk, ir.IntType(mask.chunk_size)), bits.type)
                bits = builder.or_(bits, builder.shl(chunk_bits, bits.type(index * mask.chunk_size)))
            return builder.trunc(emit(builder, bits), ir.IntType(64))

        return types.int64(mask), codegen

    return reduce_mask


# The index of the first true lane, which must exist.
find_first_true = _create_mask_reduction(lambda builder, bits: builder.cttz(bits, cgutils.false_bit))
# Bit `l` of the result is lane `l`, for up to 64 lanes.
to_bitmask = _create_mask_reduction(lambda builder, bits: bits)


@intrinsic
def to_float32(typing_context: Any, vector: Any) -> Any:
    """Convert an integer vector to float32."""
    convert = ir.IRBuilder.sitofp if vector.dtype.signed else ir.IRBuilder.uitofp
    emit = partial(convert, typ=ir.VectorType(ir.FloatType(), vector.chunk_size))
    return _VectorType(types.float32, vector.lane_count)(vector), _map_chunks(vector, emit)


@intrinsic
def convert_indices(typing_context: Any, vector: Any, array: Any) -> Any:
    """Convert a vector of indices to the dtype of `array`: from float to uint8 or uint16, or the reverse."""
    result_type = _VectorType(array.dtype, vector.lane_count)
    int32_chunk_type = ir.VectorType(_INT32, vector.chunk_size)
    result_chunk_type = datamodel.default_manager.lookup(result_type).get_value_type().element

    def emit(builder: Any, chunk: Any) -> Any:
        if result_type.is_float:
            return builder.sitofp(builder.zext(chunk, int32_chunk_type), result_chunk_type)
        return builder.trunc(builder.fptosi(chunk, int32_chunk_type), result_chunk_type)

    return result_type(vector, array), _map_chunks(vector, emit, slice(1))
