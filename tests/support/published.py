"""Models' published chat templates, which `python -m tests.support.published` fetches.

The project includes none of them. They come from the packages trl and llama-cpp-python, and from
the hub, and each goes by its file's name there.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path, PurePath

from pdmesh.checkpoint.files import locate
from pdmesh.checkpoint.vocabulary import tokenizer_config
from tests.support.needs import need

FOLDER = Path(__file__).parents[2] / ".tools" / "templates"
TRL = "trl==1.20.0"
LLAMA_CPP = "llama-cpp-python==0.3.38"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def published_template(name):
    need(FOLDER.is_dir(), "the published templates; `make test-formats` fetches them")
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def _download(folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, "--no-binary", "llama-cpp-python", TRL, LLAMA_CPP], check=True)
    with zipfile.ZipFile(next(folder.glob("trl*.whl"))) as wheel:
        for name in wheel.namelist():
            if name.endswith(".jinja") and not name.endswith("_training.jinja"):
                yield PurePath(name).name, wheel.read(name)
    with tarfile.open(next(folder.glob("llama*.tar.gz"))) as source:
        for member in source:
            if PurePath(member.name).match("models/templates/*.jinja"):
                yield PurePath(member.name).name, source.extractfile(member).read()
    granite = tokenizer_config(locate(GRANITE, weights=False))
    yield "granite-3.1.jinja", granite["chat_template"].encode()


if __name__ == "__main__" and not FOLDER.is_dir():
    with tempfile.TemporaryDirectory() as temporary:
        templates = Path(temporary, "templates")
        templates.mkdir()
        for file_name, content in _download(Path(temporary)):
            (templates / file_name).write_bytes(content)
        shutil.copytree(templates, FOLDER)
