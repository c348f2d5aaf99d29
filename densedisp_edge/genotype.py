"""The genotype and its JSON form. A genotype holds every architectural choice of a network.

Nothing in it depends on the image size or the disparity range. docs/pipeline.md explains the notation that `str`
returns. Training checkpoints store that string, so it must not change.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from densedisp_edge.errors import ModelError

VERSION = 2  # of the JSON form; a gene that version 1 lacks takes its default
STRIDE = 2  # pixels per cell of the matching grid, along each axis, and pixels of disparity per label
ALIGNMENT = 16  # images are padded to a multiple of this, so that every hourglass level has an integer size
MAX_LEVELS = 4
MAX_NODES = 64
PATCH_SIZE = 37  # the width and height of the patch that the paper's network maps to one feature vector


def _check_value(name: str, value: object, allowed: Sequence[object]) -> None:
    """Raise a ModelError that names the gene `name`, unless `value` is in `allowed` and has the same type."""
    if type(value) is not type(allowed[0]) or value not in allowed:
        choices = f"an integer from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"in {allowed}"
        raise ModelError(f"The gene '{name}' is {value!r}; it must be {choices}.")


def _check_fields(genes: object, **allowed_by_field: Sequence[object]) -> None:
    """Check scalar fields of `genes` whose names equal their stored keys."""
    for field, allowed in allowed_by_field.items():
        _check_value(field, getattr(genes, field), allowed)


@dataclass(frozen=True)
class HourglassGenes:
    """The genes of an hourglass: a small U-Net on the matching grid."""

    widths: tuple[int, ...]  # channel counts at 1, 1/2, ... of the grid's size
    blocks: int = 0  # the number of residual 3x3 convolutions at the coarsest level
    separable: bool = False  # whether each block is a depthwise 3x3 followed by a 1x1 convolution
    entry_kernel: int = 1
    exit_kernel: int = 1
    dilation: int = 1  # of the blocks

    def __post_init__(self) -> None:
        _check_value("number of widths", len(self.widths), range(1, MAX_LEVELS + 1))
        for width in self.widths:
            _check_value("widths", width, range(1, 257))
        _check_fields(
            self,
            blocks=range(9),
            separable=(False, True),
            entry_kernel=(1, 3, 5),
            exit_kernel=(1, 3),
            dilation=range(1, 9),
        )

    def __str__(self) -> str:
        dilation = f"d{self.dilation}" if self.dilation > 1 else ""
        blocks = f"+{self.blocks}{'s' if self.separable else ''}{dilation}" if self.blocks else ""
        return f"{'-'.join(map(str, self.widths))}{blocks} k{self.entry_kernel}{self.exit_kernel}"


@dataclass(frozen=True)
class MrfGenes:
    """The genes of the message-passing algorithm."""

    method: str = "trwp"
    iterations: int = 1
    rho: float = 1.0  # TRWP's tree-reweighting coefficient; always 1 for ISGMR
    directions: int = 4

    def __post_init__(self) -> None:
        _check_fields(
            self,
            method=("isgmr", "trwp"),
            iterations=range(1, 9),
            rho=(0.5, 1.0) if self.method == "trwp" else (1.0,),
            directions=(4, 8, 16),
        )

    @property
    def is_reweighted(self) -> bool:
        """Whether beliefs are halved before messages are computed from them."""
        return self.rho == 0.5

    def __str__(self) -> str:
        directions = f"-{self.directions}" if self.directions > 4 else ""
        return f"{self.method}{directions}{'/2' if self.is_reweighted else ''} x{self.iterations}"


@dataclass(frozen=True)
class LayerGene:
    """A node of the paper's network: a convolution with `same` or `valid` padding, a batch `norm`, or `none`."""

    op: str
    kernel: int = 0  # the kernel size of a convolution
    filters: int = 0  # the output channel count of a convolution

    def __post_init__(self) -> None:
        max_kernel = PATCH_SIZE if self.op == "valid" else 11
        _check_fields(
            self,
            op=("same", "valid", "norm", "none"),
            kernel=tuple(range(3, max_kernel + 1, 2)) if self.is_conv else (0,),
            filters=(32, 64) if self.is_conv else (0,),
        )

    @property
    def is_conv(self) -> bool:
        """Whether the node is a convolution."""
        return self.op in ("same", "valid")

    @property
    def size_reduction(self) -> int:
        """The number of pixels by which the node reduces the width and the height."""
        return self.kernel - 1 if self.op == "valid" else 0

    def __str__(self) -> str:
        return f"{self.op}{self.kernel}:{self.filters}" if self.is_conv else self.op


@dataclass(frozen=True)
class EdgeGenotype:
    """A network of the `edge` search space. The defaults are the initial genotype of a search."""

    space: ClassVar[str] = "edge"

    color: bool = False
    features: HourglassGenes = HourglassGenes((8,), 1, True, 3)  # both views share its weights
    channels: int = 8  # the length of a feature vector
    penalty_network: HourglassGenes = HourglassGenes((8,))  # predicts the MRF's edge penalties from the left view
    mrf: MrfGenes = MrfGenes()
    head: HourglassGenes = HourglassGenes((8, 8, 16, 32), 1)  # predicts refinement weights from the matching cues
    dilations: tuple[int, ...] = (8, 3, 1)  # the neighbor distance of each mixing round, in grid cells
    stride: int = STRIDE  # at 2 * STRIDE, the images are downsampled first
    scales: int = 1  # at 2, the penalty network also receives the cues of a match at half the grid's size

    def __post_init__(self) -> None:
        _check_value("colour", self.color, (False, True))
        _check_fields(self, channels=range(1, 65), stride=(STRIDE, 2 * STRIDE), scales=(1, 2))
        _check_value("number of reaches", len(self.dilations), range(1, 7))
        for dilation in self.dilations:
            _check_value("reaches", dilation, range(1, 33))

    @property
    def downsamples_input(self) -> bool:
        """Whether the network runs on images of half the input size."""
        return self.stride > STRIDE

    @property
    def plane_count(self) -> int:
        """The channel count of a prepared image: the four gray pixels of a cell, and two color differences if any."""
        return STRIDE**2 + (2 if self.color else 0)

    def compute_grid_size(self, pixels: int) -> int:
        """Return the height or width of the finest matching grid, for an image height or width of `pixels`."""
        return compute_grid_size(compute_downsampled_size(pixels) if self.downsamples_input else pixels)

    def __str__(self) -> str:
        return (
            f"{'colour' if self.color else 'grey'}, features {self.features}>{self.channels}, "
            f"guide {self.penalty_network}, {self.mrf}, head {self.head}, reaches {'-'.join(map(str, self.dilations))}"
            + (f", stride {self.stride}" if self.downsamples_input else "")
            + (f", {self.scales} scales" if self.scales > 1 else "")
        )


@dataclass(frozen=True)
class PaperGenotype:
    """A network of the `paper` search space: DenseDisp's Siamese chain at full size, inner products and an argmax."""

    space: ClassVar[str] = "paper"
    stride: ClassVar[int] = 1
    scales: ClassVar[int] = 1
    downsamples_input: ClassVar[bool] = False

    nodes: tuple[LayerGene, ...]
    median: bool = False  # whether a median filter follows the argmax
    mrf: MrfGenes | None = None

    def __post_init__(self) -> None:
        _check_value("number of nodes", len(self.nodes), range(1, MAX_NODES + 1))
        _check_value(
            "sum of kernel - 1 over the valid nodes", sum(node.size_reduction for node in self.nodes), (PATCH_SIZE - 1,)
        )
        _check_fields(self, median=(False, True))

    @property
    def channels(self) -> int:
        """The length of a feature vector."""
        return [node.filters for node in self.nodes if node.is_conv][-1]

    def compute_grid_size(self, pixels: int) -> int:
        """Return the height or width of the matching grid, which equals the image's height or width `pixels`."""
        return pixels

    def __str__(self) -> str:
        nodes = " ".join(map(str, self.nodes))
        return nodes + (f", {self.mrf}" if self.mrf else "") + (", median" if self.median else "")


Genotype = EdgeGenotype | PaperGenotype

# From each field of each gene type to its JSON key, in stored order. A key never changes when its field is renamed.
STORED_KEYS: dict[type, dict[str, str]] = {
    MrfGenes: {"method": "method", "iterations": "iterations", "rho": "rho", "directions": "directions"},
    HourglassGenes: {
        "widths": "widths",
        "blocks": "blocks",
        "separable": "separable",
        "entry_kernel": "entry_kernel",
        "exit_kernel": "exit_kernel",
        "dilation": "dilation",
    },
    LayerGene: {"op": "op", "kernel": "kernel", "filters": "filters"},
    PaperGenotype: {"nodes": "nodes", "median": "median", "mrf": "mrf"},
    EdgeGenotype: {
        "color": "colour",
        "features": "features",
        "channels": "channels",
        "penalty_network": "guide",
        "mrf": "mrf",
        "head": "head",
        "dilations": "reaches",
        "stride": "stride",
        "scales": "scales",
    },
}


def encode_genes(genes: Any) -> Any:
    """Return `genes` as nested dictionaries under their stored keys."""
    if type(genes) in STORED_KEYS:
        return {key: encode_genes(getattr(genes, field)) for field, key in STORED_KEYS[type(genes)].items()}
    return tuple(map(encode_genes, genes)) if isinstance(genes, tuple) else genes


def decode_genes(gene_type: type, values: Mapping[str, Any]) -> Any:
    """Return a `gene_type` from `values` by stored key. Nested genes must be decoded already; missing ones default.

    Raises:
        KeyError: `values` has an unknown key.
        ModelError: A value is out of range.
    """
    field_by_key = {key: field for field, key in STORED_KEYS[gene_type].items()}
    return gene_type(
        **{field_by_key[key]: tuple(value) if type(value) is list else value for key, value in values.items()}
    )


def serialize_genotype(genotype: Genotype) -> str:
    """Return the JSON form of `genotype`, on one line."""
    return json.dumps({"version": VERSION, "space": genotype.space, **encode_genes(genotype)})


def parse_genotype(text: str | bytes) -> Genotype:
    """Parse the JSON form of a genotype, of this version or an earlier one.

    Raises:
        ModelError: `text` is malformed, has a later version, or has a gene that is out of range.
    """
    try:
        genes = json.loads(text)
        version, space = genes.pop("version"), genes.pop("space", EdgeGenotype.space)
        if version not in range(1, VERSION + 1):
            raise ModelError(f"The genotype has version {version!r}, not 1 to {VERSION}. Upgrade densedisp-edge.")
        _check_value("space", space, (EdgeGenotype.space, PaperGenotype.space))
        if space == EdgeGenotype.space or genes.get("mrf") is not None:
            genes["mrf"] = decode_genes(MrfGenes, {**genes["mrf"], "rho": float(genes["mrf"].get("rho", 1))})
        if space == PaperGenotype.space:
            nodes = [decode_genes(LayerGene, node) for node in genes["nodes"]]
            return decode_genes(PaperGenotype, {**genes, "nodes": nodes})
        for key in ("features", "guide", "head"):
            genes[key] = decode_genes(HourglassGenes, genes[key])
        return decode_genes(EdgeGenotype, {**genes, "reaches": tuple(genes["reaches"])})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(
            f"The genotype is malformed ({type(error).__name__}: {error}). docs/pipeline.md shows its form."
        ) from error


def compute_downsampled_size(size: int, level: int = 1) -> int:
    """Return `ceil(size / 2**level)`."""
    return (size + (2**level - 1)) // 2**level


def compute_label_count(max_disparity: int, stride: int = STRIDE) -> int:
    """Return the number of labels, each `stride` pixels wide, that cover disparities from 0 to `max_disparity`."""
    return -(-max_disparity // stride)


def compute_grid_size(pixels: int) -> int:
    """Return the height or width of the Prepare operator's output, for an input height or width of `pixels`."""
    return -(-pixels // ALIGNMENT) * ALIGNMENT // STRIDE
