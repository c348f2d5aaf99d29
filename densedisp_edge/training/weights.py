"""Trainable weights: creating them, storing them as safetensors, and converting them to a model directory."""

from pathlib import Path

import safetensors.torch
import torch

from densedisp_edge.errors import ModelError
from densedisp_edge.export.onnx_exporter import export_network
from densedisp_edge.files import write_files_atomically
from densedisp_edge.genotype import Genotype, compute_label_count, parse_genotype, serialize_genotype
from densedisp_edge.graph.model_file import DEFAULT_MAX_DISPARITY, Model
from densedisp_edge.graph.model_lookup import GRAPH_FILE, WEIGHTS_FILE, locate_model
from densedisp_edge.nn.network import Network, build_network
from densedisp_edge.runtime.backends.parity import CHECK_MAX_DISPARITY, generate_check_pair, require_agreement
from densedisp_edge.runtime.stereo import Stereo

# The metadata of a safetensors file. The keys must never change.
FORMAT_KEY, FORMAT_VERSION = "dde.format", "1"
GENOTYPE_KEY = "dde.genotype"


def check_finite(tensors: dict[str, torch.Tensor]) -> None:
    """Raise ModelError if any of `tensors` holds NaN or infinity."""
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ModelError("Training diverged: the weights are no longer finite. In `dde train`, lower --learning-rate.")


def encode_tensors(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> bytes:
    """Return the content of a safetensors file. Raise ModelError if a tensor is not finite."""
    check_finite(tensors)
    host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(host_tensors, {FORMAT_KEY: FORMAT_VERSION, **metadata})


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors and metadata that `encode_tensors` wrote. Raise ModelError if `path` holds anything else."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Restore it, or train into another directory.") from error
    if (version := metadata.get(FORMAT_KEY)) != FORMAT_VERSION:
        raise ModelError(f"{path} has {FORMAT_KEY} {version!r}, not {FORMAT_VERSION!r}. Upgrade densedisp-edge.")
    return tensors, metadata


def create_network(genotype: Genotype, seed: int) -> Network:
    """Return a network with random weights that depend only on `seed`. The global random state is preserved."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build_network(genotype)


def load_network(model: str | Path) -> Network:
    """Load the trainable network of a shipped name or a model directory. Raise ModelError if it has none."""
    graph_path = locate_model(model)
    weights_path = graph_path.with_name(WEIGHTS_FILE)
    if graph_path.name != GRAPH_FILE or not weights_path.is_file():
        raise ModelError(
            f"{model} has no trainable weights. Use a shipped name, or a directory from `dde train` or `dde search`."
        )
    tensors, metadata = read_tensors(weights_path)
    return restore_network(parse_genotype(metadata.get(GENOTYPE_KEY, "")), tensors, str(weights_path))


def restore_network(genotype: Genotype, state_dict: dict[str, torch.Tensor], source: str) -> Network:
    """Return the network of `genotype` with the weights `state_dict`. `source` names them in a ModelError."""
    network = build_network(genotype)
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ModelError(f"The weights in {source} do not fit the genotype. Restore them.") from error
    return network


def convert_to_model(network: Network, max_disparity: int = DEFAULT_MAX_DISPARITY) -> Model:
    """Export `network` to ONNX, with `max_disparity` as its default range. It is left on the CPU in eval mode."""
    return Model.parse(export_network(network.cpu().eval(), max_disparity).SerializeToString(), "the trained model")


def convert_to_verified_model(network: Network, max_disparity: int = DEFAULT_MAX_DISPARITY) -> Model:
    """Return `convert_to_model(network)`. Raise ModelError if its CPU backend output differs from torch's."""
    model = convert_to_model(network, max_disparity)
    left, right = generate_check_pair()
    with torch.no_grad():
        views = (torch.from_numpy(view).permute(2, 0, 1)[None].float() for view in (left, right))
        disparity, confidence, _ = network(*views, compute_label_count(CHECK_MAX_DISPARITY, network.genotype.stride))
    result = Stereo(model, max_disparity=CHECK_MAX_DISPARITY, backend="cpu")(left, right)
    require_agreement(result, disparity[0].numpy(), confidence[0].numpy(), "torch")
    return model


def save_model(network: Network, directory: Path, max_disparity: int = DEFAULT_MAX_DISPARITY) -> None:
    """Write `network` as a model directory. Nothing is written unless it is finite and its export is verified."""
    check_finite(network.state_dict())
    write_model(network, convert_to_verified_model(network, max_disparity), directory)


def write_model(network: Network, model: Model, directory: Path) -> None:
    """Write the weights of `network`, then its graph `model`. The graph is last because it marks a complete model."""
    weights = encode_tensors(network.state_dict(), {GENOTYPE_KEY: serialize_genotype(network.genotype)})
    write_files_atomically({directory / WEIGHTS_FILE: weights, directory / GRAPH_FILE: model.proto.SerializeToString()})
