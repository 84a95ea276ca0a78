"""Runs docs/grpcurl.md as it is written."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support.hosts import need_own_network
from tests.support.needs import need
from tests.support.processes import PATIENCE_S, Process

PAGE = Path(__file__).parents[2] / "docs" / "grpcurl.md"
# The output of each code block after the first must match its pattern here.
EXPECTED = [
    r"pdmesh.v1.Inference\n.*rpc Generate.*SERVING",
    r"FINISH_REASON_(LENGTH|STOP)",
    r"(?=.*prefill-0)(?=.*decode-0)",
    r'"pairings".*"transport".*"terms"',
    r'"refusal".*"transports".*pigeon',
    r'"gen-\w+".*"running"',
    r"^\{",
]


def test_every_command_in_the_grpcurl_page_works_as_described(model, tmp_path):
    need(shutil.which("grpcurl"), "grpcurl")
    need_own_network()
    up, *blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    with Process(["bash", "-c", f"exec {up}"], env={"PDMESH_MODEL": str(model)}) as mesh:
        mesh.expect("pdmesh is ready")
        script = "echo =====\n".join(blocks) + "wait $!"  # The request outlives the drain.
        run = subprocess.run(
            ["bash", "-ec", script],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert run.returncode == 0, run.stderr
        for output, pattern in zip(run.stdout.split("=====\n"), EXPECTED, strict=True):
            assert re.search(pattern, output, re.DOTALL), (pattern, output)
        mesh.expect("decode-0 was told to stop, and won't be restarted")
