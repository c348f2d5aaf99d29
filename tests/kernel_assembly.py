"""Runs a `dde` command on an empty Numba cache, and reports the assembly of the two kernels that dominate a frame."""

import json
import os
import subprocess


def run_and_get_assembly(python, arguments, cache_directory):
    """Return the command's output, and the assembly of `sweep` (message passing) and `run_bands` (convolutions)."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}  # Numba cannot disassemble cached code
    stdout = subprocess.check_output([python, __file__, *arguments], env=environment, text=True)
    output, assembly = stdout.rstrip().rsplit("\n", 1)
    return output, json.loads(assembly)


if __name__ == "__main__":
    from densedisp_edge.cli import app
    from densedisp_edge.mrf.sweep import sweep
    from densedisp_edge.runtime.backends.cpu.convolution.kernel import run_bands

    app(standalone_mode=False)
    print(json.dumps({kernel.__name__: kernel.inspect_asm(kernel.signatures[0]) for kernel in (sweep, run_bands)}))
