import json
from dataclasses import replace

import pytest
import torch

from densedisp_edge import DdeError
from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.training import loop
from densedisp_edge.training.augmentation import augment_pairs
from densedisp_edge.training.batches import BatchDataset
from densedisp_edge.training.config import TrainingConfig
from densedisp_edge.training.losses import compute_stereo_loss
from densedisp_edge.training.weights import create_network, load_network, read_tensors, save_model

CPU = torch.device("cpu")
CONFIG = TrainingConfig(steps=20, batch_size=2, crop=(128, 48))


def train_from_scratch(config=CONFIG, report_progress=lambda *_: None, checkpoint_path=None):
    network = create_network(EdgeGenotype(), config.seed)
    loop.train_network(network, config, BatchDataset(config, []), CPU, report_progress, checkpoint_path)
    return network


def have_equal_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@torch.no_grad()
def compute_held_out_loss(network):
    views, truth, visible = BatchDataset(replace(CONFIG, batch_size=24, seed=99), [])[0]
    views, is_unmatchable = augment_pairs(views, torch.Generator().manual_seed(0))
    return compute_stereo_loss(network(views[:, 0], views[:, 1], 32), truth, visible, is_unmatchable, 2)[0]


def test_training_lowers_loss_and_updates_all_weights():
    initial_network, network = create_network(EdgeGenotype(), 0), train_from_scratch(replace(CONFIG, steps=240))
    assert compute_held_out_loss(network) < 0.9 * compute_held_out_loss(initial_network)
    assert not any(map(torch.equal, network.parameters(), initial_network.parameters()))


def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    checkpoint_path, steps = tmp_path / "checkpoint", []
    with pytest.raises(KeyboardInterrupt):
        train_from_scratch(report_progress=interrupt, checkpoint_path=checkpoint_path)
    with pytest.raises(DdeError, match="steps was 20"):
        train_from_scratch(replace(CONFIG, steps=30), checkpoint_path=checkpoint_path)
    resumed = train_from_scratch(report_progress=lambda step, *_: steps.append(step), checkpoint_path=checkpoint_path)
    assert steps == [20]
    assert have_equal_weights(resumed, train_from_scratch())
    assert not have_equal_weights(resumed, train_from_scratch(replace(CONFIG, seed=1)))


def test_saved_model_round_trips(tmp_path):
    network = create_network(EdgeGenotype(color=True, dilations=(2,)), 3)
    save_model(network, tmp_path)
    assert have_equal_weights(load_network(tmp_path), network)
    (tmp_path / "weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(DdeError, match="damaged"):
        load_network(tmp_path)


def test_save_model_rejects_diverged_weights(tmp_path):
    network = create_network(EdgeGenotype(), 0)
    network.head.exit.bias.data[0] = torch.nan
    with pytest.raises(DdeError, match="diverged"):
        save_model(network, tmp_path)
    assert not list(tmp_path.iterdir())


def test_augmentation_statistics(scene):
    view = torch.from_numpy(scene.left[:40, :60].copy())
    views, is_unmatchable = augment_pairs(view.expand(300, 2, *view.shape), torch.Generator().manual_seed(0))
    assert torch.equal(views, views.round().clamp(0, 255))
    assert 0 < is_unmatchable.float().mean() < 0.1
    views = views[~is_unmatchable]
    assert 0.2 < (views[:, :, 0] == views[:, :, 2]).flatten(1).all(1).float().mean() < 0.5
    exposure_stops = (views[:, 0].mean((1, 2, 3)) / views[:, 1].mean((1, 2, 3))).log2().abs()
    assert exposure_stops.median() < 0.25 < 0.8 < exposure_stops.max()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_loader_workers_produce_the_same_batches():
    batches = BatchDataset(replace(CONFIG, steps=4), [])
    in_process, from_workers = (
        list(loop.load_batches(batches, 2, torch.device(device_type))) for device_type in ("cpu", "cuda")
    )
    assert len(in_process) == 2
    torch.testing.assert_close(from_workers, in_process, rtol=0, atol=0)


def test_checkpoint_keeps_its_stored_names(tmp_path):
    train_from_scratch(replace(CONFIG, steps=1), checkpoint_path=tmp_path / "checkpoint")
    tensors, metadata = read_tensors(tmp_path / "checkpoint")
    assert {"step", "network/head.exit.bias", "optimiser0/0/momentum_buffer", "optimiser1/0/exp_avg"} <= set(tensors)
    assert list(json.loads(metadata["dde.run"])) == [
        *("steps", "batch", "crop", "max_disparity", "learning_rate", "seed", "data", "textures", "procedural_share"),
        *("genotype", "the starting weights' checksum", "the data's fingerprint"),
    ]
