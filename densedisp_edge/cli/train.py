"""The `dde train` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from densedisp_edge.cli import options
from densedisp_edge.cli.output_lock import lock_output_directory
from densedisp_edge.errors import require_extra
from densedisp_edge.genotype import parse_genotype
from densedisp_edge.training.config import TRAINING_RECIPES
from densedisp_edge.units import parse_size


def _create_option(help_text: str, field: str, metavar: str | None = None) -> Any:
    """Return an option whose help shows the default of the `TrainingConfig` field in each recipe."""
    defaults = {name: getattr(recipe.defaults, field) for name, recipe in TRAINING_RECIPES.items()}
    descriptions = (
        f"{'{}x{}'.format(*value) if isinstance(value, tuple) else value} for {name} networks"
        for name, value in defaults.items()
    )
    return typer.Option(metavar=metavar, help=f"{help_text} [default: {'; '.join(descriptions)}]")


def train(
    data: options.TrainingDataOption = None,
    out: Annotated[Path, typer.Option(help="The directory for the model and its checkpoint.")] = Path("dde-train"),
    model: Annotated[str | None, typer.Option(help="Fine-tune this shipped model or model directory.")] = None,
    genotype: Annotated[Path | None, typer.Option(help="Train the architecture in this JSON file.")] = None,
    steps: Annotated[int | None, _create_option("Optimization steps.", "steps")] = None,
    batch: Annotated[int | None, _create_option("Crops in each step.", "batch_size")] = None,
    crop: Annotated[str | None, _create_option("The size of a crop.", "crop", metavar="WxH")] = None,
    max_disparity: Annotated[
        int | None, _create_option("The disparity range of the crops. The model runs at any range.", "max_disparity")
    ] = None,
    learning_rate: Annotated[
        float | None, _create_option("The peak rate. With --model, the default is divided by 5.", "learning_rate")
    ] = None,
    procedural_share: Annotated[
        float | None, _create_option("The fraction of crops that are procedural, with --data.", "procedural_fraction")
    ] = None,
    textures: Annotated[
        list[Path] | None, typer.Option(help="Photographs, or directories of them, that texture procedural scenes.")
    ] = None,
    seed: options.SeedOption = 0,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    overwrite: options.OverwriteOption = False,
) -> None:
    """Train or fine-tune a model. Repeat the command to resume a stopped run."""
    require_extra("train", "torch", "safetensors", purpose="Training")
    from densedisp_edge.cli.progress import ProgressView
    from densedisp_edge.training.runner import run_training

    lock_output_directory(out)
    with closing(ProgressView()) as view:
        run_training(
            out,
            model=model,
            genotype=parse_genotype(genotype.read_bytes()) if genotype else None,
            data_paths=data or (),
            texture_paths=textures or (),
            device_name=device,
            overwrite=overwrite,
            report_progress=view.show_training,
            steps=steps,
            batch_size=batch,
            crop=None if crop is None else parse_size(crop),
            max_disparity=max_disparity,
            learning_rate=learning_rate,
            procedural_fraction=procedural_share,
            seed=seed,
        )
    options.print_model_location(out)
