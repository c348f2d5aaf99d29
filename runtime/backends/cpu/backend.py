"""The CPU backend: custom operators, and the convolution segments between them, run as Numba kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.calib.health.state import Health
from densedisp_edge.cgroups import get_available_memory, get_total_memory
from densedisp_edge.cpu.buffer_pool import BufferPool
from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.errors import InputError
from densedisp_edge.genotype import compute_label_count
from densedisp_edge.graph.model_file import INPUT_NAMES, OUTPUT_NAMES, Model
from densedisp_edge.graph.operators import MATCH
from densedisp_edge.graph.shape_inference import GraphPlan, OperatorNode, translate_graph_errors
from densedisp_edge.limits import MAX_VOLUME_BYTES
from densedisp_edge.runtime.backends.base import HealthCheck, InputPair
from densedisp_edge.runtime.backends.cpu.bands import run_in_bands, split_into_bands
from densedisp_edge.runtime.backends.cpu.convolution.arena import ArenaLayout
from densedisp_edge.runtime.backends.cpu.convolution.program import ConvolutionProgram
from densedisp_edge.runtime.backends.cpu.convolution.schedule import schedule_segments
from densedisp_edge.runtime.backends.cpu.operators import Kernel, create_kernel, estimate_working_bytes
from densedisp_edge.runtime.result import Result

MAX_BAND_BYTES = 768 << 20
BAND_MEMORY_DIVISOR = 3  # a band uses at most a third of the total memory
FRAME_BYTES_PER_PIXEL = 17  # the rectified views, and the result's image, disparity and confidence


class KernelCall(NamedTuple):
    """One custom operator or one convolution segment, with the names of its tensors."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    kernel: Kernel
    stage: tracing.Stage | None = None  # None if the kernel reports its own stages


def _estimate_graph_bytes(plan: GraphPlan, thread_count: int) -> int:
    nodes = [part for part in plan.parts if isinstance(part, OperatorNode)]
    arena_bytes = 4 * ArenaLayout(schedule_segments(plan), thread_count).size
    return arena_bytes + sum(estimate_working_bytes(node, plan.genotype) for node in nodes)


def _check_memory(size: tuple[int, int], graph_bytes: int) -> None:
    """Refuse in advance: Linux overcommits, so the allocation would succeed and the OOM killer would strike later."""
    subject = f"Matching {size[0]}x{size[1]} images at this max_disparity needs"
    if graph_bytes > MAX_VOLUME_BYTES:
        raise InputError(
            f"{subject} {graph_bytes / 2**30:.1f} GB, and the limit is {MAX_VOLUME_BYTES >> 30} GB. "
            "Reduce the image size or max_disparity."
        )
    required_bytes = graph_bytes + FRAME_BYTES_PER_PIXEL * size[0] * size[1]
    if required_bytes > (available_bytes := get_available_memory()):
        raise InputError(
            f"{subject} {required_bytes >> 20} MB of memory, and {available_bytes >> 20} MB are available. "
            "Reduce the image size or max_disparity, or raise the container's memory limit."
        )


def _create_kernel_calls(plan: GraphPlan, pool: ThreadPool) -> list[KernelCall]:
    segments = schedule_segments(plan)
    compiled_segments = map(ConvolutionProgram(segments, pool).compile_segment, segments)
    calls = []
    for part in plan.parts:
        if isinstance(part, OperatorNode):
            stage = None if part.schema is MATCH else part.schema.stage
            calls.append(KernelCall(part.inputs, part.outputs, create_kernel(part, plan.genotype, pool), stage))
        else:
            calls.append(KernelCall(*next(compiled_segments)))
    return calls


class CpuBackend:
    """The `Backend` for CPUs.

    Args:
        max_band_bytes: A frame that needs more working memory is matched in overlapping bands of rows. The default
            depends on the machine's memory.
    """

    name, precision, gpu_bytes = "cpu", "fp32", 0

    def __init__(self, model: Model, max_disparity: int, thread_count: int, max_band_bytes: int | None = None) -> None:
        self._model, self._pool = model, ThreadPool(thread_count)
        self._max_band_bytes = max_band_bytes or min(MAX_BAND_BYTES, get_total_memory() // BAND_MEMORY_DIVISOR)
        self._label_count = compute_label_count(max_disparity, model.genotype.stride)
        self._size: tuple[int, int] | None = None
        self.kernel_calls: list[KernelCall] = []

    def compile_network(self, size: tuple[int, int]) -> None:
        """Allocate the buffers for `size` (width, height), or raise InputError if they would not fit in memory."""
        if size == self._size:
            return
        self._size, self.kernel_calls = None, []  # frees the previous size's buffers first
        width, height = size
        with translate_graph_errors(self._model):
            plan = GraphPlan(self._model, (height, width, 3), self._label_count)
            graph_bytes = _estimate_graph_bytes(plan, self._pool.count)
            self._bands = split_into_bands(height, height * self._max_band_bytes // graph_bytes)
            band_height = self._bands[0].height
            _check_memory(size, graph_bytes * band_height // height)
            if band_height < height:
                plan = GraphPlan(self._model, (band_height, width, 3), self._label_count)
            self.kernel_calls = _create_kernel_calls(plan, self._pool)
        self._image_buffers = BufferPool((height, width, 3), np.uint8)
        self._size = size  # set last, so that a fork or an interrupt leaves no partially compiled network

    def _run_network(self, *views: np.ndarray) -> list[np.ndarray]:
        tensors = dict(zip(INPUT_NAMES, views, strict=True))
        for call in self.kernel_calls:
            tensors.update(zip(call.outputs, call.kernel(*(tensors[name] for name in call.inputs)), strict=True))
            if call.stage:
                tracing.end_stage(*call.stage)
        return [tensors[name] for name in OUTPUT_NAMES]

    def __call__(self, pair: InputPair, check_health: HealthCheck | None = None) -> Result:
        rectified = pair.get_rectified()
        self.compile_network(pair.size)
        tracing.end_stage(tracing.RECTIFICATION, "conversion and rectification")
        health = check_health(rectified) if check_health else Health()
        tracing.end_stage(*tracing.HEALTH_CHECK)
        disparity, confidence = run_in_bands(self._run_network, self._bands, rectified.left, rectified.right)
        rectified.invalidate_pixels(disparity, confidence, health.compute_min_parallax(rectified.calibration))
        tracing.end_stage(tracing.DEPTH, "borders")
        image = self._image_buffers.acquire()
        image[:] = rectified.left  # the caller may reuse its buffer for the next frame
        tracing.end_stage(tracing.TRANSFERS, "copy of the image")
        return Result(disparity, confidence, image, rectified.calibration, health=health)
