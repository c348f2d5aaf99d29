"""The GPU implementation of each custom operator, as calls of the CUDA kernels.

A function in `OPERATORS` takes the context, the node, and the arrays of the node's inputs and then its outputs. It
allocates any workspace and returns the launch.
"""

from collections.abc import Callable
from ctypes import c_int
from functools import partial
from typing import cast

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.errors import SetupError
from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.graph import operators as schemas
from densedisp_edge.graph.shape_inference import OperatorNode
from densedisp_edge.mrf.schedule import Schedule
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import Launch, run_launches
from densedisp_edge.trt_mrf.bindings import FLOAT_PLANES, HALF_GROUPS, PREPARE_WORKSPACE_BYTES, MatchParameters, Size

# The stage of each phase of `dde_match_phase`. Latency reports store these names.
MATCH_PHASE_STAGES = (
    (tracing.CORRELATION, "correlation"),
    schemas.MATCH.stage,
    (tracing.REFINEMENT, "sub-pixel and cues"),
)
HALF_GROUP_PRODUCERS = (schemas.PREPARE, schemas.MATCH)  # these can store their last output in either layout


def get_layout(array: DeviceArray) -> int:
    """Return the tensor layout of dde_mrf.h that the dtype of `array` implies."""
    return HALF_GROUPS if array.dtype == np.float16 else FLOAT_PLANES


def create_match_parameters(feature_shape: tuple[int, ...], label_count: int, schedule: Schedule) -> MatchParameters:
    """Return the parameters of `dde_match` for features of `feature_shape` [C,H,W]."""
    return MatchParameters(
        *feature_shape,
        label_count,
        2 * schedule.axes,
        schedule.iterations,
        schedule.is_sequential,
        schedule.is_reweighted,
    )


def _bind_downsample(context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
    return context.bind_kernel("downsample", *arrays, Size(*node.input_shapes[0][:2]))


def _bind_prepare(context: ExecutionContext, node: OperatorNode, image: DeviceArray, planes: DeviceArray) -> Launch:
    workspace = DeviceArray.empty((PREPARE_WORKSPACE_BYTES,), np.uint8)
    plane_count, *grid_shape = node.output_shapes[0]
    return context.bind_kernel(
        "prepare", image, planes, workspace, Size(*image.shape[:2]), Size(*grid_shape), plane_count, get_layout(planes)
    )


def _bind_match(context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
    schedule = Schedule.from_genes(cast(EdgeGenotype, context.model.genotype).mrf)
    parameters = create_match_parameters(arrays[0].shape, node.label_count, schedule)
    if not (workspace_bytes := context.library.dde_get_match_workspace_size(parameters)):
        raise SetupError(
            f"The GPU kernels cannot match {node.label_count} labels on features of shape {arrays[0].shape}. "
            "Use the cpu backend."
        )
    workspace, launches = DeviceArray.empty((workspace_bytes,), np.uint8), list[Launch]()
    cue_layout, multiprocessor_count = get_layout(arrays[-1]), context.stream.gpu.multiprocessor_count
    for phase, stage in enumerate(MATCH_PHASE_STAGES):
        launches += [
            context.bind_kernel("match_phase", *arrays, workspace, parameters, cue_layout, multiprocessor_count, phase),
            context.add_timing_event(stage),
        ]
    return partial(run_launches, launches)


def _bind_refine(context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
    coarse_disparity, logits, _image, *outputs = arrays  # the image supplies only the output size
    dilations, grid_shape = cast(EdgeGenotype, context.model.genotype).dilations, node.input_shapes[0][1:]
    return context.bind_kernel(
        "refine",
        *(coarse_disparity, logits, *outputs, DeviceArray.empty((2, *grid_shape))),
        *(Size(*node.output_shapes[0]), Size(*grid_shape)),
        *((c_int * len(dilations))(*dilations), len(dilations), node.label_count),
    )


def _bind_upsample(context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
    # The third input is the image, which supplies only the output size.
    return context.bind_kernel("upsample", *arrays[:2], *arrays[3:], Size(*node.output_shapes[0]))


def _bind_confidence_filter(context: ExecutionContext, node: OperatorNode, *arrays: DeviceArray) -> Launch:
    return context.bind_kernel("filter_confidence", *arrays, Size(*node.input_shapes[0]))


OPERATORS: dict[schemas.OperatorSchema, Callable[..., Launch]] = {
    schemas.DOWNSAMPLE: _bind_downsample,
    schemas.PREPARE: _bind_prepare,
    schemas.MATCH: _bind_match,
    schemas.REFINE: _bind_refine,
    schemas.UPSAMPLE: _bind_upsample,
    schemas.CONFIDENCE_FILTER: _bind_confidence_filter,
}
