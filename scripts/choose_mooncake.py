"""Prints the extra whose build of Mooncake suits this environment, and uninstalls other builds."""

import argparse
import subprocess
import sys

import torch

from pdmesh.kv_transfer.transport import mooncake_build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for-gpu", action="store_true", help="even if this machine has none")
    has_gpu = parser.parse_args().for_gpu or torch.cuda.is_available()
    extra = mooncake_build.suitable_extra(has_gpu, torch.version.cuda)
    installed = mooncake_build.installed_builds()
    if installed and installed != [mooncake_build.DISTRIBUTIONS[extra]]:
        # The builds share their files, so the right one can't stay while another is removed.
        uninstall = [sys.executable, "-m", "pip", "uninstall", "--yes", *installed]
        subprocess.run(uninstall, stdout=sys.stderr, check=True)
    print(extra)


if __name__ == "__main__":
    main()
