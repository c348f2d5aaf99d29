"""The `dde search` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.cli import options
from densedisp_edge.cli.output_lock import lock_output_directory
from densedisp_edge.errors import require_extra
from densedisp_edge.search.config import DEFAULT_STUDY_NAME, REPORT_FILE, SAMPLERS, SearchConfig
from densedisp_edge.search.spaces.registry import DEFAULT_SPACE, SPACES
from densedisp_edge.units import parse_milliseconds, parse_size

WeightOption = Annotated[float | None, typer.Option(help="Its weight in the energy. [default: see docs/search.md]")]


def _add_defaults(help_text: str, attribute: str) -> str:
    """Append the value of `attribute` in each search space to `help_text`."""
    return f"{help_text} [default: {'; '.join(f'{getattr(SPACES[name], attribute)} in {name}' for name in SPACES)}]"


def search(
    device: Annotated[
        str, typer.Option(help="Where latency is measured: local, or a name from `dde device`.")
    ] = "local",
    data: options.TrainingDataOption = None,
    size: Annotated[str, typer.Option(metavar="WxH", help="The image size at which latency is measured.")] = "640x480",
    max_disparity: Annotated[int, typer.Option(help="The disparity range at which latency is measured.")] = 128,
    max_latency: Annotated[
        str | None, typer.Option(help="A budget for the p95 latency of a frame, such as 15ms.")
    ] = None,
    trials: Annotated[int, typer.Option(help="Total trials, including those of earlier runs and other workers.")] = 20,
    patience: Annotated[
        int | None,
        typer.Option(
            help=_add_defaults("Stop after this many trials without improvement; 0 never stops.", "default_patience")
        ),
    ] = None,
    trial_steps: Annotated[
        int | None, typer.Option(help=_add_defaults("Training steps for each candidate.", "default_trial_steps"))
    ] = None,
    final_steps: Annotated[
        int | None,
        typer.Option(help=_add_defaults("Further training steps for the best trial.", "default_final_steps")),
    ] = None,
    space: Annotated[str, typer.Option(help=f"The search space: {' or '.join(SPACES)}.")] = DEFAULT_SPACE,
    sampler: Annotated[str, typer.Option(help=f"One of {', '.join(SAMPLERS)}.")] = SAMPLERS[0],
    scenario: Annotated[int | None, typer.Option(help="The paper's energy function, 1 to 4. [default: 1]")] = None,
    median: Annotated[bool, typer.Option("--median", help="End the paper's networks with a median filter.")] = False,
    error_weight: WeightOption = None,
    latency_weight: WeightOption = None,
    flops_weight: WeightOption = None,
    out: Annotated[Path, typer.Option(help="The directory for the model and the report.")] = Path("dde-search"),
    storage: Annotated[
        str | None,
        typer.Option(envvar="DDE_STORAGE", help="postgresql://user@host/database [default: SQLite, in --out]"),
    ] = None,
    study: Annotated[str, typer.Option(help="The study's name in --storage.")] = DEFAULT_STUDY_NAME,
    worker: Annotated[bool, typer.Option("--worker", help="Only add trials; another run trains the best one.")] = False,
    seed: options.SeedOption = 0,
    backend: Annotated[
        str | None,
        typer.Option(help=f"The backend to measure. {options.BACKEND_HELP} [default: the study's, else auto]"),
    ] = None,
    threads: options.ThreadsOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Find the best network for a device, and train it. Repeat the command to resume."""
    require_extra("train", "torch", "safetensors", "optuna", "matplotlib", purpose="A search")
    config = SearchConfig.from_options(
        space_name=space.strip().lower(),
        sampler_name=sampler.strip().lower().replace("nsga-ii", "nsga2"),
        image_size=parse_size(size),
        max_disparity=max_disparity,
        max_latency_ms=None if max_latency is None else parse_milliseconds(max_latency),
        trial_steps=trial_steps,
        seed=seed,
        backend=backend.strip().lower() if backend else None,
        thread_count=threads,
        scenario=scenario,
        has_median_filter=median,
        error_weight=error_weight,
        latency_weight=latency_weight,
        flops_weight=flops_weight,
    )
    from densedisp_edge.cli.progress import ProgressView
    from densedisp_edge.runtime.remote.device_store import find_device
    from densedisp_edge.search.runner import run_search

    if not worker:
        lock_output_directory(out)
    with closing(ProgressView(trials)) as view:
        best_trial = run_search(
            config,
            find_device(device.strip()),
            out,
            trial_count=trials,
            patience=patience,
            final_steps=final_steps,
            data_paths=data or (),
            storage_url=storage,
            study_name=study,
            is_worker=worker,
            overwrite=overwrite,
            report_progress=view.show_training,
            report_candidates=view.show_ranking,
        )
    if best_trial and (measurement := best_trial.measurement):
        print(
            f"Best trial: {best_trial.number}. After its final training: {measurement}, "
            f"on the {measurement.timing['backend']} backend\nReport: {out / REPORT_FILE}"
        )
        options.print_model_location(out)
