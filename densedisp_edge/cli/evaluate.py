"""The `dde eval` command."""

from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from densedisp_edge.cli import options, output_lock
from densedisp_edge.files import write_json
from densedisp_edge.models import DEFAULT_MODEL
from densedisp_edge.output_paths import check_overwrite

if TYPE_CHECKING:
    from densedisp_edge.evaluation.evaluator import ScoreAccumulator


class Baseline(str, Enum):
    """The choices of --baseline."""

    SGBM = "sgbm"


def print_scores(scores: "ScoreAccumulator", model_name: str) -> None:
    """Print each method's mean score on each dataset, and the error ratio to SGBM if that was evaluated."""
    from densedisp_edge.cli.terminal import print_table
    from densedisp_edge.evaluation.outputs import MODEL_METHOD, SGBM_METHOD

    rows = []
    for dataset, pairs in scores.by_dataset.items():
        model_labels = (dataset.name, str(len(pairs)), str(dataset.rule), model_name)
        for method in scores.methods:
            mean = scores.compute_mean(dataset, method)
            rows.append(
                (
                    *(model_labels if method == MODEL_METHOD else ("", "", "", method)),
                    f"{mean.bad_percent:.2f}%",
                    f"{mean.end_point_error:.2f} px",
                    f"{mean.valid_percent:.1f}%",
                    f"{mean.bad_percent_of_valid:.2f}%",
                )
            )
    print_table(("Set", "Pairs", "Bad if", "Method", "Bad", "EPE", "Valid", "Bad of valid"), rows, text_columns=4)
    if (ratio := scores.compute_error_ratio(MODEL_METHOD, SGBM_METHOD)) is not None:
        print(f"Error ratio to SGBM: {ratio:.3f}")


def evaluate(
    data: Annotated[list[Path], typer.Option(help="A directory of pairs with ground truth. May be repeated.")],
    model: options.ModelOption = DEFAULT_MODEL,
    baseline: Annotated[Baseline | None, typer.Option(case_sensitive=False, help="Also score OpenCV's SGBM.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write every pair's scores to this file.")] = None,
    image_directory: Annotated[
        Path | None, typer.Option("--pictures", help="Write each pair's error image to this directory.")
    ] = None,
    max_disparity: Annotated[
        int | None, typer.Option(help="[default: the dataset's range, or one that covers the ground truth]")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help=f"{options.BACKEND_HELP} [default: cpu, as each image size needs its own engine]")
    ] = None,
    threads: options.ThreadsOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Measure a model's disparity error, by each dataset's metric."""
    from densedisp_edge.cli.terminal import create_progress_bar
    from densedisp_edge.data import datasets, images
    from densedisp_edge.evaluation import evaluator, outputs, sgbm
    from densedisp_edge.graph.model_lookup import load_model, locate_model
    from densedisp_edge.runtime.stereo import Stereo

    pairs, loaded_model = datasets.find_pairs(*data), load_model(model)
    image_paths = outputs.get_error_image_paths(pairs, image_directory) if image_directory else {}
    if image_directory:
        output_lock.lock_output_directory(image_directory)
    if json_path:
        output_lock.lock_output_file(json_path)
    input_paths = [locate_model(model), *(path for pair in pairs for path in pair.files)]
    check_overwrite([*image_paths.values(), *filter(None, [json_path])], overwrite, input_paths)

    backend = (backend or ("tensorrt" if loaded_model.is_engine else "cpu")).strip().lower()
    methods: dict[str, evaluator.MatcherFactory] = {
        outputs.MODEL_METHOD: partial(Stereo, loaded_model, backend=backend, threads=threads)
    }
    if baseline:
        methods[outputs.SGBM_METHOD] = sgbm.SgbmMatcher
    if max_disparity is None and loaded_model.is_exported:
        max_disparity = loaded_model.max_disparity

    scores = evaluator.ScoreAccumulator()
    with create_progress_bar() as progress:
        for evaluation in progress.track(
            evaluator.evaluate_pairs(pairs, methods, max_disparity), len(pairs), description="Scoring"
        ):
            scores.add(evaluation)
            if image_directory:
                images.write_image(image_paths[evaluation.pair], outputs.draw_error_image(evaluation))
    print_scores(scores, model)
    if json_path:
        write_json(json_path, outputs.serialize_scores(scores, model))
