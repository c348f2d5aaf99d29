"""The `dde doctor` command."""

from typing import Annotated

import typer

from densedisp_edge.errors import SetupError


def doctor(
    device: Annotated[str, typer.Option(help="The machine to check: local, or a name from `dde device`.")] = "local",
) -> None:
    """Check this machine, from its libraries to an engine against the CPU. A first run on a GPU takes minutes."""
    from densedisp_edge.runtime.diagnostics import FAILED, run_all_checks
    from densedisp_edge.runtime.remote.device_store import find_device

    target = find_device(device.strip())
    failed_names = []
    for result in run_all_checks(target.get_system_info(), target.run_check):
        print(f"{result.name:14} {result.state:8} {result.message}", flush=True)
        if result.state == FAILED:
            failed_names.append(result.name)
    if failed_names:
        raise SetupError(f"These checks failed: {', '.join(failed_names)}. Each line above has a hint.")
