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
    command = ["node", script, *arguments]
    environ = os.environ | env
    run = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, env=environ)
    assert run.returncode == 0, run.stderr
    return run.stdout.decode()


def test_nodes_openai_package_gets_chats_tool_calls_schemas_and_errors(mesh_with_keys, reference):
    env = {"OPENAI_BASE_URL": mesh_with_keys.url + "/v1", "OPENAI_API_KEY": "client-key"}
    found = json.loads(node(HERE / "openai_check.js", **env))
    text = reference.reply("the quick brown fox", 12)
    lamps = [{"on": True}, {"on": False}]
    assert (found["whole"], found["streamed"]) == (text, [text, text])
    assert found["called"] in [[["lamp", arguments]] for arguments in lamps]
    assert found["shaped"] in lamps
    assert found["echoed"] == ["a", "b"]
    assert found["refused"] == ["BadRequestError", "top_p"]
    assert found["locked"] == ["AuthenticationError", None]


def test_the_typescript_example_streams_cancels_and_reports_an_error(mesh_with_keys, reference):
    example = HERE.parents[1] / "clients" / "typescript" / "dist" / "example.js"
    assert node(example, mesh_with_keys.grpc, PDMESH_API_KEY="client-key") == (
        f"model: tiny\n{reference.reply('Name three rivers.', 48)}\ntokens: 48\n"
        "stopped: Canceled\nrefused: top_p: must be above 0 and at most 1, and is 2.0\n"
    )
