"""The CPU backend's implementation of each custom operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from densedisp_edge.cpu.thread_pool import ThreadPool
from densedisp_edge.errors import SetupError
from densedisp_edge.genotype import Genotype
from densedisp_edge.graph import operators
from densedisp_edge.graph.shape_inference import OperatorNode
from densedisp_edge.mrf.matcher import Matcher, compute_volume_bytes
from densedisp_edge.runtime.backends.cpu.argmax import Argmax
from densedisp_edge.runtime.backends.cpu.confidence_filter import ConfidenceFilter
from densedisp_edge.runtime.backends.cpu.prepare import Prepare, standardize_image
from densedisp_edge.runtime.backends.cpu.refine import Refine
from densedisp_edge.runtime.backends.cpu.resample import Downsample, Upsample

# Maps a node's input arrays to its output arrays. Neither has a batch axis.
Kernel = Callable[..., Sequence[np.ndarray]]

# A factory runs once for each image size. It takes the node, the model's genotype and the thread pool.
KERNEL_FACTORIES: dict[operators.OperatorSchema, Callable[[OperatorNode, Any, ThreadPool], Kernel]] = {
    operators.DOWNSAMPLE: lambda node, genotype, pool: Downsample(node.input_shapes[0]),
    operators.PREPARE: lambda node, genotype, pool: Prepare(node.input_shapes[0], genotype.plane_count, pool),
    operators.MATCH: lambda node, genotype, pool: Matcher(node.input_shapes[0], node.label_count, genotype.mrf, pool),
    operators.REFINE: lambda node, genotype, pool: Refine(
        node.output_shapes[0], genotype.dilations, node.label_count, pool
    ),
    operators.UPSAMPLE: lambda node, genotype, pool: Upsample(node.output_shapes[0]),
    operators.CONFIDENCE_FILTER: lambda node, genotype, pool: ConfidenceFilter(node.input_shapes[0], pool),
    operators.STANDARDIZE: lambda node, genotype, pool: standardize_image,
    operators.ARGMAX: lambda node, genotype, pool: Argmax(node.output_shapes[0], node.label_count, genotype, pool),
}


def create_kernel(node: OperatorNode, genotype: Genotype, pool: ThreadPool) -> Kernel:
    """Return the kernel of `node`, or raise SetupError if its operator has no CPU implementation."""
    if node.schema not in KERNEL_FACTORIES:
        raise SetupError(f"The cpu backend does not implement the operator {node.schema.op_type}. Use another backend.")
    return KERNEL_FACTORIES[node.schema](node, genotype, pool)


def estimate_working_bytes(node: OperatorNode, genotype: Genotype) -> int:
    """Return the approximate size of the float32 outputs, int16 copies of the inputs, and any cost volumes."""
    plane_bytes = 4 * sum(map(math.prod, node.output_shapes)) + 2 * sum(map(math.prod, node.input_shapes))
    if node.schema not in (operators.MATCH, operators.ARGMAX):
        return plane_bytes
    _, row_count, column_count = node.input_shapes[0]
    return plane_bytes + compute_volume_bytes(row_count, column_count, node.label_count, genotype.mrf)
