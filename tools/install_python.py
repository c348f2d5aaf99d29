"""Install conda-forge's CPython into a prefix, with no conda client: install_python.py VERSION PREFIX"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def install_python(version: str, prefix: str) -> None:
    records = await solve(["conda-forge"], [f"python {version}.*"], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_python(*sys.argv[1:]))
