"""Weight inheritance: initializing a child network from its parent wherever their tensor shapes overlap."""

from collections.abc import Iterable

import torch

from densedisp_edge.nn.hourglass import Conv

NEW_BLOCK_GAIN = 0.1  # a residual block that the parent lacks starts close to the identity


def _get_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return views of the non-scalar state, with each convolution weight as [outputs, inputs, height, width]."""
    filters = {f"{name}.weight": conv.get_filters() for name, conv in module.named_modules() if isinstance(conv, Conv)}
    return {name: tensor for name, tensor in (module.state_dict() | filters).items() if tensor.ndim}


def _copy_overlap(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the leading channels and the kernel centers. Inherited outputs get zero weights for new inputs and taps."""
    target[: len(source)] = 0
    for axis, (target_length, source_length) in enumerate(zip(target.shape, source.shape, strict=True)):
        length = min(target_length, source_length)
        target = target.narrow(axis, (target_length - length) // 2 if axis > 1 else 0, length)
        source = source.narrow(axis, (source_length - length) // 2 if axis > 1 else 0, length)
    target.copy_(source)


@torch.no_grad()
def inherit_weights(module_pairs: Iterable[tuple[torch.nn.Module, torch.nn.Module]]) -> None:
    """Initialize each child module in place from its parent, so that a larger child starts with the same output.

    Args:
        module_pairs: Pairs of a child module and a parent module, from `SearchSpace.pair_modules`.
    """
    for child, parent in module_pairs:
        parent_tensors = _get_tensors(parent)
        for name, tensor in _get_tensors(child).items():
            if name in parent_tensors:
                _copy_overlap(tensor, parent_tensors[name])
            elif ".blocks." in name and (tensor.ndim == 1 or tensor.shape[1] > 1):  # not a depthwise weight
                tensor *= NEW_BLOCK_GAIN
            elif name == "guide.side.weight":  # the input from a second scale that the parent lacks
                tensor.zero_()
