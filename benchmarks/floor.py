"""The memory traffic and FLOPs of a frame on the native backend, and the resulting lower bound on an Orin Nano Super.

It only counts, and measures no time. Usage: python benchmarks/floor.py
"""

import math
from itertools import product

from densedisp_edge.cli.terminal import print_table
from densedisp_edge.genotype import MrfGenes, compute_label_count
from densedisp_edge.graph.cost import count_flops
from densedisp_edge.graph.model_file import INPUT_NAMES
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.graph.operators import MATCH
from densedisp_edge.graph.shape_inference import GraphPlan, OperatorNode
from densedisp_edge.runtime.backends.gpu.native_runner import NativeRunner, fuse_segment

MODELS, SIZES, MAX_DISPARITY = ("fast", "balanced", "accurate"), ((640, 480), (1280, 720)), 128
BYTES_PER_MS = 102e6  # 102 GB/s


def count_volume_bytes(genes: MrfGenes) -> int:
    """Return the traffic per pixel and label. Costs are uint8, totals uint16, and messages uint8 from 8 directions."""
    assert genes.iterations == 1 and genes.rho == 1
    later_axis_count, message_bytes = genes.directions // 2 - 1, 1 if genes.directions >= 8 else 2
    first_axis_bytes = 1 + 2 + 2 * message_bytes  # correlation writes the costs, which both directions read
    # A later axis reads the total that the one before it wrote: TRWP in both directions, ISGMR once beside the costs.
    return first_axis_bytes + later_axis_count * (
        2 + 2 * 2 + 2 * 2 if genes.method == "trwp" else 2 + 2 + 2 + 2 * message_bytes
    )


def count_bytes(name: str, size: tuple[int, int]) -> tuple[int, int]:
    """Return the traffic of the cost volumes and of all other tensors, assuming no cache hits between kernels."""
    model = load_model(name)
    plan = GraphPlan(model, (size[1], size[0], 3), compute_label_count(MAX_DISPARITY, model.genotype.stride))
    volume_bytes, tensors, grouped = 0, [], NativeRunner.find_grouped_tensors(plan)
    for part in plan.parts:
        if not isinstance(part, OperatorNode):
            tensors += [name for fused in fuse_segment(plan, part) for name in (*fused.layer.inputs, *fused.outputs)]
            continue
        tensors += part.inputs + part.outputs
        if part.schema is MATCH:
            volume_bytes += count_volume_bytes(model.genotype.mrf) * math.prod(part.output_shapes[0]) * part.label_count

    def count_tensor_bytes(name: str) -> int:
        first_extent, *other_extents = plan.shapes[name]
        column_bytes = (
            2 * -(-first_extent // 8) * 8 if name in grouped else first_extent * (1 if name in INPUT_NAMES else 4)
        )
        return column_bytes * math.prod(other_extents)

    return volume_bytes, sum(map(count_tensor_bytes, tensors))


def format_row(name: str, size: tuple[int, int]) -> tuple[str, ...]:
    """Return the table row of the model `name` at `size` (width, height)."""
    byte_counts, flops = count_bytes(name, size), count_flops(load_model(name).genotype, size, MAX_DISPARITY).total
    cells = *(f"{count / 1e6:.0f} MB" for count in byte_counts), f"{flops / 1e9:.1f}"
    return name, "{}x{}".format(*size), *cells, f"{sum(byte_counts) / BYTES_PER_MS:.1f} ms"


if __name__ == "__main__":
    header = "Model", "Size", "Volumes", "Other tensors", "GFLOP", "Memory floor"
    print_table(header, [format_row(*case) for case in product(MODELS, SIZES)], text_columns=2)
