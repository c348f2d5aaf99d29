"""Checks of the fused tensor-core convolutions against unfused layers in float64. They do not need pytest."""

from collections import Counter
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from densedisp_edge.genotype import EdgeGenotype, HourglassGenes, MrfGenes
from densedisp_edge.graph.layers import RELU, SIGMOID
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.graph.shape_inference import ConvolutionSegment
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import CudaStream, get_gpu
from densedisp_edge.runtime.backends.gpu.fusion import fuse_layers
from densedisp_edge.runtime.backends.gpu.native_runner import bind_convolution
from densedisp_edge.training.weights import convert_to_model, create_network
from densedisp_edge.trt_mrf.bindings import load_library
from densedisp_edge.trt_mrf.build import get_cached_library

RELATIVE_TOLERANCE = 1.5e-3  # of a tensor's largest value: three roundings to float16


def compute_layer(layer, tensors):
    """Return the output of `layer` in float64."""
    total = torch.tensor(layer.bias, dtype=torch.float64)[:, None, None].expand(layer.shape)
    if layer.filters.size:
        window = layer.stride, layer.padding, layer.dilation, layer.shape[0] if layer.is_depthwise else 1
        total = total + functional.conv2d(tensors[layer.source], torch.tensor(layer.filters).double(), None, *window)
    if layer.addend:
        factor = 1 + layer.is_addend_upsampled
        total = total + tensors[layer.addend].repeat_interleave(factor, 1).repeat_interleave(factor, 2)
    return {0: total, RELU: total.relu(), SIGMOID: total.sigmoid()}[layer.activation]


def convert_to_groups(planes):
    """Convert [C,H,W] to float16 [C/8,H,W,8]."""
    padded = np.pad(planes.numpy(), ((0, -len(planes) % 8), (0, 0), (0, 0)))
    return np.moveaxis(padded.reshape(-1, 8, *planes.shape[1:]), 1, -1).astype(np.float16)


def create_unusual_model():
    """Return a model with genes that no shipped model has: 5x5 kernels, odd widths and unprojectable outputs."""
    features, head = HourglassGenes((5, 9), 1, True, 5, 3, dilation=3), HourglassGenes((40, 12), 1, True, 5, 1)
    genotype = EdgeGenotype(
        features=features, channels=7, head=head, mrf=MrfGenes("trwp", 2, 0.5, 16), stride=4, scales=2
    )
    with torch.no_grad():
        return convert_to_model(create_network(genotype, 0))


def check_convolutions(model_name, size, *, device):
    gpu, generator = get_gpu(), torch.Generator().manual_seed(0)
    model = create_unusual_model() if model_name == "unusual" else load_model(model_name)
    with gpu.activate():
        context = ExecutionContext(
            model.specialize(size, 32), CudaStream(gpu), load_library(get_cached_library(gpu.architecture))
        )
        layers = [layer for part in context.plan.parts if isinstance(part, ConvolutionSegment) for layer in part.layers]
        tensors, reader_counts = {}, Counter(name for layer in layers for name in layer.inputs)
        for layer in layers:
            for name in layer.inputs:
                if name not in tensors:
                    tensors[name] = torch.randn(context.plan.shapes[name], generator=generator).double()
            tensors[layer.output] = compute_layer(layer, tensors)
        convolutions = fuse_layers(layers, reader_counts, context.plan.shapes)
        assert len(convolutions) < 0.8 * len(layers)
        assert {layer.output for layer in layers} - set(reader_counts) <= {
            name for convolution in convolutions for name in convolution.outputs
        }
        for convolution in convolutions:
            inputs = [convert_to_groups(tensors[name]) for name in convolution.layer.inputs]
            expected = [
                convert_to_groups(tensors[name]) if name in reader_counts else tensors[name].float().numpy()
                for name in convolution.outputs
            ]
            arrays = [DeviceArray.from_host(values, context.stream) for values in inputs]
            arrays += [DeviceArray.from_host(np.full_like(values, np.nan), context.stream) for values in expected]
            launch = bind_convolution(context, convolution, *arrays)
            launch()
            context.stream.synchronize()
            for array, values in zip(arrays[len(inputs) :], expected, strict=True):
                tolerance = RELATIVE_TOLERANCE * np.abs(values).max() * (2 if convolution.projection else 1)
                np.testing.assert_allclose(array.numpy(), values, atol=tolerance, err_msg=convolution.name)


CONVOLUTION_CHECKS = {
    f"check_convolutions {model_name}": partial(check_convolutions, model_name, size)
    for model_name, size in (("fast", (75, 45)), ("balanced", (40, 9)), ("accurate", (17, 16)), ("unusual", (75, 20)))
}
