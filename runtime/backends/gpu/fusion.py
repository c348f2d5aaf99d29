"""Fusing a graph's layers into launches of the tensor-core convolution kernel, and packing their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from densedisp_edge.graph.layers import Layer, Shape
from densedisp_edge.trt_mrf.bindings import CHANNELS_PER_GROUP, MAX_PROJECTED_GROUPS


@dataclass(frozen=True, eq=False)
class FusedConvolution:
    """The layers that one call of `dde_convolve` computes.

    Attributes:
        layer: The main convolution, which is never depthwise.
        skip_filters: [output channels, addend channels, 1, 1]: the convolution that is applied to `layer.addend`.
        projection: A 1x1 convolution of the output of `layer`.
        stores_output: Whether the output of `layer` is stored. It is not if only `projection` reads it.
    """

    layer: Layer
    skip_filters: np.ndarray
    projection: Layer | None = None
    stores_output: bool = True

    @property
    def outputs(self) -> list[str]:
        """The names of the tensors that the call stores."""
        return [layer.output for layer in (self.layer if self.stores_output else None, self.projection) if layer]

    @property
    def name(self) -> str:
        """The stage name in latency reports."""
        return self.layer.name + (f" + {self.projection.name}" if self.projection else "")


def _is_pointwise(layer: Layer) -> bool:
    return layer.filters.size > 0 and layer.filters.shape[2] == layer.stride == 1


def _expand_depthwise(layer: Layer) -> Layer:
    """Return the equivalent dense convolution."""
    if not layer.is_depthwise:
        return layer
    return replace(layer, filters=np.eye(layer.shape[0])[:, :, None, None] * layer.filters, is_depthwise=False)


def fuse_layers(
    layers: Sequence[Layer], reader_counts: Mapping[str, int], shapes: Mapping[str, Shape]
) -> list[FusedConvolution]:
    """Return fused convolutions that compute the same function as `layers`, in a valid execution order.

    Args:
        layers: One segment's layers, in execution order.
        reader_counts: For each tensor, the number of layers and nodes in the whole graph that read it.
        shapes: The shape of each tensor.
    """
    fused: dict[str, FusedConvolution] = {}  # by the output of the main convolution

    def get_linear_producer(name: str | None) -> Layer | None:
        """Return the convolution that computes `name`, if it has one reader, no activation and no addend."""
        producer = fused[name].layer if name in fused and reader_counts[name] == 1 else None
        return producer if producer and not (producer.activation or producer.addend) else None

    for layer in map(_expand_depthwise, layers):
        # A linear convolution followed by a 1x1 convolution, as in a separable one, is one dense convolution.
        if _is_pointwise(layer) and (producer := get_linear_producer(layer.source)):
            del fused[producer.output]
            matrix = layer.filters[:, :, 0, 0].astype(np.float64)
            layer = replace(
                layer,
                filters=np.tensordot(matrix, producer.filters, 1),
                bias=matrix @ producer.bias + layer.bias,
                name=layer.name.rpartition(".")[0],
                **{key: getattr(producer, key) for key in ("source", "stride", "dilation", "padding")},
            )
        skip_filters = np.eye(layer.shape[0], shapes[layer.addend][0] if layer.addend else 0)[:, :, None, None]
        # In a sum of two convolutions, a 1x1 convolution becomes the other's skip connection.
        if producer := get_linear_producer(layer.addend):
            main, skip = layer, producer
            if _is_pointwise(layer) and not _is_pointwise(producer) and not layer.is_addend_upsampled:
                main, skip = replace(producer, output=layer.output, activation=layer.activation), layer
            if _is_pointwise(skip):
                del fused[producer.output]
                layer, skip_filters = replace(main, addend=skip.source, bias=main.bias + skip.bias), skip.filters
        fused[layer.output] = FusedConvolution(layer, skip_filters)

    # Each remaining 1x1 convolution becomes its producer's projection, if the producer's channels fit in registers.
    for layer in [convolution.layer for convolution in fused.values()]:
        source = fused.get(layer.source) if _is_pointwise(layer) and not layer.addend else None
        if source and not source.projection and source.layer.shape[0] <= MAX_PROJECTED_GROUPS * CHANNELS_PER_GROUP:
            del fused[layer.output]
            fused[layer.source] = replace(source, projection=layer, stores_output=reader_counts[layer.source] > 1)
    return list(fused.values())


def _pad_to_groups(values: np.ndarray, axis_count: int) -> np.ndarray:
    """Pad the first `axis_count` axes with zeros to whole channel groups."""
    padding = [(0, -size % CHANNELS_PER_GROUP if axis < axis_count else 0) for axis, size in enumerate(values.shape)]
    return np.pad(values, padding)


def _split_into_tiles(filters: np.ndarray) -> np.ndarray:
    """Convert [outputs, inputs, height, width] to [input groups, height, width, output groups, 8, 8]."""
    output_count, input_count, *kernel_shape = (padded := _pad_to_groups(filters, 2)).shape
    return padded.reshape(
        *(output_count // CHANNELS_PER_GROUP, CHANNELS_PER_GROUP),
        *(input_count // CHANNELS_PER_GROUP, CHANNELS_PER_GROUP),
        *kernel_shape,
    ).transpose(2, 4, 5, 0, 1, 3)


def pack_parameters(convolution: FusedConvolution) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat float16 weights and float32 bias, in the order that `DdeConvolution` in dde_mrf.h defines."""
    layer, projections = convolution.layer, [convolution.projection] if convolution.projection else []
    tiles = [
        _split_into_tiles(layer.filters),
        _split_into_tiles(convolution.skip_filters),
        *(_split_into_tiles(projection.filters).swapaxes(0, 3) for projection in projections),
    ]
    bias = np.concatenate([_pad_to_groups(part.bias, 1) for part in (layer, *projections)])
    return np.concatenate([part.ravel() for part in tiles]).astype(np.float16), bias.astype(np.float32)
