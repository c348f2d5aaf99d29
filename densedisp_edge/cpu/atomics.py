"""Atomic counters, a spin wait and a monotonic clock for Numba kernels.

The spin wait synchronizes threads whose waits are shorter than the latency of sleeping and waking.
"""

import os
import time
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from densedisp_edge.cpu.simd import inlined

_yield_thread = types.ExternalFunction("sched_yield" if os.name == "posix" else "SwitchToThread", types.intc())


def _emit_item_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, [arguments[1]])


@intrinsic
def atomic_increment(typing_context: Any, counters: Any, index: Any) -> Any:
    """Increment the int64 `counters[index]` atomically, and return its previous value.

    The ordering is acquire-release: a thread that reads the new value also sees this thread's earlier writes.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw(
            "add",
            _emit_item_pointer(context, builder, signature, arguments),
            context.get_constant(types.int64, 1),
            "acq_rel",
        )

    return types.int64(counters, types.intp), codegen


@intrinsic
def _atomic_load(typing_context: Any, counters: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_emit_item_pointer(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, types.intp), codegen


@intrinsic
def read_clock_ticks(typing_context: Any) -> Any:
    """Return the monotonic clock as an int64: nanoseconds on POSIX, and performance counter ticks on Windows."""

    def codegen(context: Any, builder: Any, *_: Any) -> Any:
        int64 = ir.IntType(64)
        timespec = cgutils.alloca_once(builder, int64, 2)
        is_posix = os.name == "posix"
        arguments = [ir.IntType(32)(time.CLOCK_MONOTONIC), timespec] if is_posix else [timespec]
        function_type = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
        name = "clock_gettime" if is_posix else "QueryPerformanceCounter"
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)
        fields = [builder.load(builder.gep(timespec, [int64(index)])) for index in (0, 1)]
        return builder.add(builder.mul(fields[0], int64(10**9)), fields[1]) if is_posix else fields[0]

    return types.int64(), codegen


@inlined
def wait_until(counters: np.ndarray, index: int, min_value: int) -> None:
    """Spin until the int64 `counters[index]` is at least `min_value`."""
    while _atomic_load(counters, index) < min_value:
        _yield_thread()  # the thread that increments the counter may need this core
