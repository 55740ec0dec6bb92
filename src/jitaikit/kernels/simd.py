"""A Numba SIMD vector type, so that small-matrix kernels solve several problems at once.

A pack is a vector of `SIMD_WIDTH` doubles, and each of its lanes belongs to an independent problem.
Code written for one problem with `+ - * /` compiles to SIMD instructions on any processor. No
arithmetic crosses lanes, so a lane's result does not depend on the other lanes. Offsets count
elements from the start of a C-contiguous float64 array and are not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

# Numba's annotation would require callers to pass the typing context.
intrinsic: Any = extending.intrinsic

_CPU_FEATURES = vars(config)["CPU_FEATURES"]
# A kernel keeps several packs in registers, and only AVX-512 has enough for packs of 16.
SIMD_WIDTH = (
    16 if "+avx512f" in (get_host_cpu_features() if _CPU_FEATURES is None else _CPU_FEATURES) else 8
)
# For annotations only: a pack exists only in compiled code.
Pack = Any
_VECTOR = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)
_ZEROS = ir.Constant(_VECTOR, None)
_MASKED_LOAD = f"llvm.masked.load.v{SIMD_WIDTH}f64.p0v{SIMD_WIDTH}f64"
_MASKED_STORE = f"llvm.masked.store.v{SIMD_WIDTH}f64.p0v{SIMD_WIDTH}f64"
_ALIGNMENT = ir.IntType(32)(8)


class _PackType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Pack")


_PACK = _PackType()


@register_model(_PackType)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a pack pointer from an intrinsic's first two arguments, an array and an offset."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


def _is_c_float64(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C" and array.dtype == types.float64


def _as_vector(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if numba_type == _PACK:
        return value
    return _emit_broadcast(builder, context.cast(builder, value, numba_type, types.float64))


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(
        ir.VectorType(scalar.type, SIMD_WIDTH)(None), scalar, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))


@intrinsic
def load_pack(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the `SIMD_WIDTH` elements of `array` that start at `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments), align=8)

    return (_PACK(array, types.intp), emit_code) if _is_c_float64(array) else None


@intrinsic
def store_pack(typing_context: Any, array: Any, offset: Any, pack: Any) -> Any:
    """Store `pack` in the `SIMD_WIDTH` elements of `array` that start at `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments), align=8)

    return (types.none(array, types.intp, _PACK), emit_code) if _is_c_float64(array) else None


@intrinsic
def load_masked_pack(typing_context: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load at most `count` elements of `array` from `offset`, and set the other lanes to 0."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, count = _emit_address(context, builder, signature, arguments), arguments[2]
        result = cgutils.alloca_once(builder, _VECTOR)
        with _emit_full_pack_branch(builder, count) as (full_branch, partial_branch):
            with full_branch:
                builder.store(builder.load(source, align=8), result)
            with partial_branch:
                operands = source, _ALIGNMENT, _emit_lane_mask(builder, count), _ZEROS
                builder.store(_emit_call(builder, _MASKED_LOAD, _VECTOR, *operands), result)
        return builder.load(result)

    return (_PACK(array, types.intp, types.intp), emit_code) if _is_c_float64(array) else None


@intrinsic
def store_masked_pack(typing_context: Any, array: Any, offset: Any, count: Any, pack: Any) -> Any:
    """Store at most the first `count` lanes of `pack` in `array` at `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, count = _emit_address(context, builder, signature, arguments), arguments[2]
        with _emit_full_pack_branch(builder, count) as (full_branch, partial_branch):
            with full_branch:
                builder.store(arguments[3], target, align=8)
            with partial_branch:
                operands = arguments[3], target, _ALIGNMENT, _emit_lane_mask(builder, count)
                _emit_call(builder, _MASKED_STORE, ir.VoidType(), *operands)

    if not _is_c_float64(array):
        return None
    return types.none(array, types.intp, types.intp, _PACK), emit_code


@intrinsic
def prefetch_cache_line(typing_context: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of the element at `offset`, which may be out of bounds."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        options = map(cgutils.int32_t, (0, 2, 1))  # Read access, level-2 cache, data cache.
        _emit_call(builder, "llvm.prefetch.p0i8", ir.VoidType(), pointer, *options)

    return types.none(array, types.intp), emit_code


def _emit_full_pack_branch(builder: Any, count: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, count.type(SIMD_WIDTH)), likely=True)


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    lane_indices = ir.Constant(ir.VectorType(count.type, SIMD_WIDTH), list(range(SIMD_WIDTH)))
    return builder.icmp_signed("<", lane_indices, _emit_broadcast(builder, count))


def _emit_call(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


@intrinsic
def broadcast_scalar_pair(typing_context: Any, count: Any, first: Any, second: Any) -> Any:
    """Make a pack with `first` in the first `count` lanes and `second` in the others."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count, *scalars = arguments
        return builder.select(
            _emit_lane_mask(builder, count),
            *(_emit_broadcast(builder, scalar) for scalar in scalars),
        )

    return _PACK(types.intp, types.float64, types.float64), emit_code


def _make_pack_operation(emit: Callable[..., Any], return_type: Any = _PACK) -> Callable[..., Any]:
    """Make the typing function of an operation on packs. Scalar arguments are broadcast."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args, arguments, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return lambda *argument_types: (return_type(*argument_types), emit_code)


@intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any) -> Any:
    """Make a pack with `scalar` in every lane."""
    return _make_pack_operation(lambda builder, pack: pack)(scalar)


@intrinsic
def compute_sqrt(typing_context: Any, pack: Any) -> Any:
    """Compute the square root of each lane."""
    name = f"llvm.sqrt.v{SIMD_WIDTH}f64"
    return _make_pack_operation(lambda builder, x: _emit_call(builder, name, _VECTOR, x))(pack)


@intrinsic
def select_if_positive(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in lanes where `condition` > 0, and `if_false` elsewhere, including NaN."""

    def emit_select(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", condition, _ZEROS), if_true, if_false)

    return _make_pack_operation(emit_select)(condition, if_true, if_false)


@intrinsic
def has_positive_lane(typing_context: Any, pack: Any) -> Any:
    """Return whether any lane is greater than 0."""

    def emit_test(builder: Any, pack: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", pack, _ZEROS), ir.IntType(SIMD_WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _make_pack_operation(emit_test, types.boolean)(pack)


def _register_operators(instruction: str, *operators: Any) -> None:
    """Overload the binary `operators` for packs with the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        # "contract" permits fused multiply-add, and no other reordering.
        return _make_pack_operation(
            lambda builder, *packs: getattr(builder, instruction)(*packs, flags=["contract"])
        )(left, right)

    # Unannotated, because Numba requires this signature to equal the lambda's.
    def resolve_overload(left, right):  # type: ignore[no-untyped-def]
        if _PACK in (left, right):
            return lambda left, right: apply_instruction(left, right)

    for binary_operator in operators:
        overload(binary_operator)(resolve_overload)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv, operator.itruediv)
