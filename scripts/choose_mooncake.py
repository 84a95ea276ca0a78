"""Prints the extra whose build of Mooncake suits this environment, and uninstalls other builds."""

import subprocess
import sys

import torch

from pdmesh.kv_transfer.transport import mooncake_build


def main() -> None:
    extra = mooncake_build.suitable_extra(torch.cuda.is_available(), torch.version.cuda)
    installed = mooncake_build.installed_builds()
    if installed and installed != [mooncake_build.DISTRIBUTIONS[extra]]:
        # The builds share their files, so the right one can't stay while another is removed.
        uninstall = [sys.executable, "-m", "pip", "uninstall", "--yes", *installed]
        subprocess.run(uninstall, stdout=sys.stderr, check=True)
    print(extra)


if __name__ == "__main__":
    main()
