"""Fetches what the tests need, so that they can run without a network.

That is the newest vLLM release's wheel and, with --models, three real models and torchvision.
"""

import subprocess
import sys

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL
from tests.support.published import GRANITE
from tests.vllm.support import FOREIGN_MODEL, NEWEST_WHEELS, PYTHON, TORCHVISION

NEWEST = ["--only-binary=:all:", "--dest", NEWEST_WHEELS, "vllm"]


def pip(command, *arguments):
    options = ["--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([PYTHON, "-m", "pip", command, *options, *arguments], check=True)


if __name__ == "__main__":
    pip("download", *NEWEST)
    if "--models" in sys.argv:
        locate(DEFAULT_MODEL, weights=True)
        locate(FOREIGN_MODEL, weights=True)
        locate(GRANITE, weights=True)
        if not TORCHVISION.exists():
            pip("install", "--target", TORCHVISION, "torchvision==0.28.0")
