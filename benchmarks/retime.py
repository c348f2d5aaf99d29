"""Time each search's best trial again, and compare with its reported latency: python benchmarks/retime.py SEARCH..."""

import argparse
import json
from pathlib import Path

from densedisp_edge.cli.terminal import print_table
from densedisp_edge.graph.model_lookup import GRAPH_FILE, SEARCH_FILE
from densedisp_edge.runtime.profiling.latency import Workload
from densedisp_edge.runtime.remote.device_store import find_device


def main() -> None:
    """Print one row per search: each figure as reported, as measured now, and the relative change."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", type=Path, nargs="+")
    parser.add_argument("--device", default="local")
    arguments = parser.parse_args()
    device = find_device(arguments.device)
    rows = []
    for directory in arguments.searches:
        summary = json.loads((directory / SEARCH_FILE).read_bytes())
        best_trial, settings = summary["pick"], summary["settings"]
        workload = Workload(settings["size"], settings["max_disparity"], settings["threads"])
        latency = device.measure_latency((directory / GRAPH_FILE).read_bytes(), workload)
        comparisons = (
            (best_trial["median_ms"], latency.median_ms),
            (best_trial["p95_ms"], latency.p95_ms),
            (best_trial["timing"]["relative"], latency.relative),
        )
        cells = (f"{reported:.2f}, {current:.2f} ({current / reported - 1:+.0%})" for reported, current in comparisons)
        rows.append((directory.name, str(settings["max_latency_ms"] or ""), *cells))
    print_table(("Search", "Budget", "Median, ms", "p95, ms", "Relative to the reference"), rows, text_columns=1)


if __name__ == "__main__":
    main()
