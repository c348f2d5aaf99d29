"""Refuses a setuptools that would misread pyproject.toml, which holds the whole configuration."""

import setuptools

# Before 22.3, pip lets a system's setuptools shadow the one in `build-system.requires`. JetPack 6's, 59.6, ignores
# the [project] table and installs an empty UNKNOWN-0.0.0 without an error.
MIN_SETUPTOOLS_MAJOR = 77

if int(setuptools.__version__.split(".")[0]) < MIN_SETUPTOOLS_MAJOR:
    raise SystemExit(
        f"densedisp-edge needs setuptools >= {MIN_SETUPTOOLS_MAJOR}, but pip is building it with "
        f"{setuptools.__version__}. Run `python -m pip install --upgrade pip`, then install it again."
    )

setuptools.setup()
