"""Operation counts of the Match operator, for a cost volume of `columns` x `rows` x `label_count`."""

from densedisp_edge.genotype import MrfGenes
from densedisp_edge.mrf.grid import AXES

# For each label and step: add the message, find and subtract the minimum, add two penalties, and take three minima.
STEP_FLOPS = 8
REWEIGHTING_FLOPS = 3


def count_correlation_flops(channels: int, columns: int, rows: int, label_count: int) -> int:
    """Return the operations that compute the cost volume. A multiply-add counts as two."""
    return 2 * channels * columns * rows * label_count


def count_message_flops(genes: MrfGenes | None, columns: int, rows: int, label_count: int) -> int:
    """Return the operations of all sweeps, or 0 if `genes` is None."""
    if genes is None:
        return 0
    edge_count = sum((rows - dy) * (columns - abs(dx)) for dy, dx in AXES[: genes.directions // 2])
    return (
        2
        * edge_count
        * genes.iterations
        * label_count
        * (STEP_FLOPS + (REWEIGHTING_FLOPS if genes.is_reweighted else 0))
    )
