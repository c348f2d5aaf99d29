"""The `dde demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from densedisp_edge.cli import options
from densedisp_edge.cli.export import export
from densedisp_edge.cli.output_lock import lock_output_directory
from densedisp_edge.cli.run import run
from densedisp_edge.cli.search import search
from densedisp_edge.errors import require_extra
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.output_paths import check_overwrite

MAX_DISPARITY = 64


def demo(
    output_directory: Annotated[Path, typer.Option("--out", help="The output directory.")] = Path("dde-demo"),
    trial_count: Annotated[int, typer.Option("--trials", help="The number of search trials.")] = 3,
    final_steps: Annotated[
        int, typer.Option("--steps", help="Training steps for the best trial. Each trial gets a fifth of them.")
    ] = 500,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Search, export and run on Middlebury's Motorcycle, then compare with the shipped model and SGBM."""
    require_extra("train", "torch", "safetensors", "optuna", purpose="The demo")
    from densedisp_edge.cli.terminal import print_table
    from densedisp_edge.data import datasets, images
    from densedisp_edge.runtime.profiling.comparison import compare_with_sgbm
    from densedisp_edge.runtime.stereo import Stereo

    scene = datasets.load_motorcycle_scene()
    size = f"{scene.left.shape[1]}x{scene.left.shape[0]}"
    left_path, right_path, model_path, image_path = (
        output_directory / name for name in ("left.png", "right.png", "found.onnx", "demo.png")
    )
    lock_output_directory(output_directory)
    check_overwrite([left_path, right_path, model_path, image_path], overwrite)

    print("1. dde search", flush=True)
    search(
        size=size,
        max_disparity=MAX_DISPARITY,
        trials=trial_count,
        trial_steps=max(final_steps // 5, 1),
        final_steps=final_steps,
        backend="cpu",
        out=output_directory / "search",
        overwrite=overwrite,
    )
    print("\n2. dde export", flush=True)
    export(model_path, model=str(output_directory / "search"), size=size, overwrite=overwrite)
    print("\n3. dde run", flush=True)
    images.write_image(left_path, scene.left)
    images.write_image(right_path, scene.right)
    run([left_path, right_path], model=str(model_path), out=output_directory, backend="cpu", overwrite=overwrite)

    matchers = {
        "found by this search": Stereo(model_path, backend="cpu"),
        f"shipped ({DEFAULT_MODEL})": Stereo(DEFAULT_MODEL, max_disparity=MAX_DISPARITY, backend="cpu"),
    }
    measurements, image = compare_with_sgbm(matchers, scene, "Middlebury 2014", datasets.MIDDLEBURY.rule, MAX_DISPARITY)
    images.write_image(image_path, image)
    rows = [
        (name, f"{score.bad_percent:.1f}%", f"{score.end_point_error:.2f} px", f"{latency_ms:.1f} ms")
        for name, (score, latency_ms) in measurements.items()
    ]
    print_table(("Motorcycle", f"Bad ({datasets.MIDDLEBURY.rule})", "EPE", "Time"), rows)
    print(f"Picture: {image_path}")
