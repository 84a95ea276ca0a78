"""Node's openai package, and the TypeScript client's example."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.needs import need
from tests.support.processes import PATIENCE_S

HERE = Path(__file__).parent


def node(script, *arguments, **env):
    need(shutil.which("node"), "Node.js")
    command, environ = ["node", script, *arguments], os.environ | env
    run = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, env=environ)
    assert run.returncode == 0, run.stderr
    return run.stdout.decode()


def test_the_openai_package(keyed, reference):
    env = {"OPENAI_BASE_URL": keyed.url + "/v1", "OPENAI_API_KEY": "client-key"}
    found = json.loads(node(HERE / "openai_check.js", **env))
    text, lamps = reference.reply("the quick brown fox", 12), [{"on": True}, {"on": False}]
    assert (found["whole"], found["streamed"]) == (text, [text, text])
    assert found["called"] in [[["lamp", arguments]] for arguments in lamps]
    assert found["shaped"] in lamps
    assert found["echoed"] == ["a", "b"]
    assert found["refused"] == ["BadRequestError", "top_p"]
    assert found["locked"] == ["AuthenticationError", None]


def test_the_typescript_example(keyed, reference):
    example = HERE.parents[1] / "clients" / "typescript" / "dist" / "example.js"
    assert node(example, keyed.grpc, PDMESH_API_KEY="client-key") == (
        f"model: tiny\n{reference.reply('Name three rivers.', 48)}\ntokens: 48\n"
        "stopped: Canceled\nrefused: top_p: must be above 0 and at most 1, and is 2.0\n"
    )
