"""What is checked before it is trusted: keys, records, addresses and checkpoints."""

import json
import logging
import shutil
import tempfile

import pytest
from pdmesh.gateway.doors import Doors
from pdmesh.gateway.request import Chat
from pdmesh.gateway.tokenizer import Tokenizer

from pdmesh.checkpoint.files import WEIGHTS_INDEX, locate
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.sources import parse_overrides, resolve, to_flags
from pdmesh.errors import Code, RequestError, StartupError
from pdmesh.models.families import fetch
from pdmesh.rpc import token_file
from pdmesh.rpc.breaker import LONGEST_PAUSE_S, Breaker
from pdmesh.rpc.records import check_record
from pdmesh.v1.worker_pb2 import ROLE_DECODE, WORKER_STATE_READY, WorkerRecord


def test_with_only_a_client_key_the_admin_routes_are_closed():
    with pytest.raises(RequestError) as raised:
        Doors(GatewaySettings(api_key="k")).check_admin("Bearer k")
    assert raised.value.code is Code.FORBIDDEN


def test_an_admin_key_alone_leaves_the_api_open():
    doors = Doors(GatewaySettings(admin_api_key="k"))
    doors.check_client(None)
    with pytest.raises(RequestError, match="admin key"):
        doors.check_admin(None)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"api_key": "a,b", "admin_api_key": "b"}, "no key in common"),
        ({"tls_cert": __file__}, "--tls-cert also needs --tls-key"),
        ({"tls_cert": "missing", "tls_key": __file__}, "can't read --tls-cert missing"),
        ({"tls_cert": __file__, "tls_key": __file__}, "not a PEM certificate"),
    ],
)
def test_doors_that_would_not_hold_are_refused(settings, reason):
    with pytest.raises(StartupError, match=reason):
        Doors(GatewaySettings(**settings))


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_an_open_gateway_beyond_loopback_warns(caplog, host, warns):
    with caplog.at_level(logging.WARNING):
        Doors(GatewaySettings()).warn_if_exposed(host)
    assert ("PDMESH_API_KEY" in caplog.text) == warns


def test_a_secret_is_in_no_error_flag_or_repr():
    for mistake in (
        lambda: resolve(GatewaySettings, {"api_key": "hunter2,"}, {}),
        lambda: parse_overrides(["gateway.api_kye=hunter2"]),
    ):
        with pytest.raises(StartupError) as raised:
            mistake()
        assert "hunter2" not in str(raised.value)
    settings = GatewaySettings(api_key="hunter2", cluster_token="hunter2")
    assert "hunter2" not in f"{settings} {to_flags(settings)} {vars(Doors(settings))}"


def test_a_token_file_counts_only_while_it_is_held_in_a_private_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with token_file.publish(7, "token") as path:
        assert (token_file.read(7), token_file.read(8)) == ("token", "")
    assert not path.exists()
    path.write_text("left by a process that was killed")
    assert token_file.read(7) == ""
    path.parent.chmod(0o755)
    with pytest.raises(PermissionError), token_file.publish(7, "token"):
        pass


@pytest.mark.parametrize(
    "change",
    [
        {"address": "unix:/run/other.sock"},
        {"address": "dns://elsewhere/host:80"},
        {"address": "host:99999"},
        {"id": "two\nlines"},
        {"num_replicas": 2**31},
        {"geometries": []},
        {"geometries": [{"page_size": 0}]},
    ],
)
def test_a_record_is_checked(change):
    info = {"id": "d", "incarnation": "i", "address": "[::1]:80", "role": ROLE_DECODE}
    info["geometries"], status = [{"page_size": 16}], {"state": WORKER_STATE_READY}
    check_record(WorkerRecord(info=info, status=status))
    with pytest.raises(RequestError, match=next(iter(change))):
        check_record(WorkerRecord(info=info | change, status=status))


def test_a_breaker_opens_at_three_failures_in_a_row_and_never_for_long():
    breaker, now = Breaker(), 0.0
    for succeeds in (False, False, True, False, False):
        breaker.on_success() if succeeds else breaker.on_failure(now)
        assert not breaker.pause_left_s(now)
    pauses = []
    for _ in range(10):
        for _ in range(5):  # Requests that were under way together count once.
            breaker.on_failure(now)
        pauses.append(breaker.pause_left_s(now))
        now += pauses[-1]
    assert (pauses[:3], pauses[-1]) == ([0.25, 0.5, 1.0], LONGEST_PAUSE_S)
    breaker.on_success()
    breaker.on_failure(now)
    assert not breaker.pause_left_s(now)


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ raise_exception.__globals__['os'].getcwd() }}",
        "{{ messages.clear() }}",
        "{% include 'config.json' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_a_chat_template_stays_in_its_sandbox(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match="the chat template refused"):
        Tokenizer(folder).render(Chat([{"role": "user", "content": "a"}]))


def test_a_checkpoints_own_code_and_pickles_are_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    for name in ("config.json", "tokenizer_config.json"):
        keys = json.loads((folder / name).read_text())
        keys["auto_map"] = dict.fromkeys(["AutoConfig", "AutoTokenizer"], "own.Own")
        (folder / name).write_text(json.dumps(keys))
    fetch(str(folder))
    assert Tokenizer(folder).encode("the fox")
    assert not (folder / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"it has no model\.safetensors"):
        fetch(str(folder))


def test_a_checkpoint_cannot_name_a_file_outside_its_folder(folder):
    (folder / WEIGHTS_INDEX).write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(StartupError, match="outside its folder"):
        locate(str(folder), weights=True)
