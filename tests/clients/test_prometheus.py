"""A real Prometheus scrapes the gateway, and answers every query of the Grafana dashboard."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import requests

from tests.support import tiny
from tests.support.needs import need
from tests.support.ports import free_port
from tests.support.processes import Process, eventually

DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana-dashboard.json"


def test_every_grafana_panel_has_data_in_prometheus(mesh_with_keys, tmp_path):
    need(shutil.which("prometheus"), "Prometheus")
    for prompt in (tiny.prompt_of(100), ""):
        headers = {"Authorization": "Bearer client-key"}
        requests.post(
            mesh_with_keys.url + "/v1/completions",
            json={"prompt": prompt},
            headers=headers,
            timeout=60,
        )
    job = {
        "job_name": "pdmesh",
        "scrape_interval": "1s",
        "authorization": {"credentials": "admin-key"},
        "static_configs": [{"targets": [urlsplit(mesh_with_keys.url).netloc]}],
    }
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]
    with Process(["prometheus", *options]) as prometheus:
        prometheus.expect("Server is ready")

        def result(query):
            parameters = {"query": query.replace("$__rate_interval", "1m").replace("$model", ".*")}
            reply = requests.get(f"http://{address}/api/v1/query", parameters, timeout=30).json()
            assert reply["status"] == "success", (query, reply)
            return reply["data"]["result"]

        eventually(lambda: result("rate(pdmesh_answer_tokens_total[1m])"), "two scrapes")
        panels = json.loads(DASHBOARD.read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        assert [query for query in queries if not result(query)] == []
