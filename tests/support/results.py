"""Results in result.json's form, made from timings by the code that a real run uses."""

import base64
import json
import re
from xml.etree import ElementTree

from pdmesh.bench.load import Timing
from pdmesh.bench.sweep import figures
from pdmesh.bench.traces import PlannedRequest
from pdmesh.recipes.sections import Benchmark

NUM_REQUESTS = 10


def point(settings, per_s, num_late=0, concurrency=None, rate=None, **role_use):
    """Ten requests end at `per_s` a second, and `num_late` of them miss the TTFT limit."""
    request = PlannedRequest(None, settings.input_len, settings.answer_tokens)
    timings = []
    for index in range(NUM_REQUESTS):
        ttft_s = 9.0 if index < num_late else 0.2
        arrivals = [ttft_s + 0.02 * token for token in range(request.output_len)]
        timings.append((request, Timing(0.0, arrivals, len(arrivals))))
    counts = {"requests": NUM_REQUESTS, "failed": 0, "error": None}
    measured = figures(timings, NUM_REQUESTS / per_s, settings)
    use = {"role_use": role_use} if role_use else {}
    return {"concurrency": concurrency, "rate": rate, **counts, **measured, **use}


def result(name, *points, split=(0, 0), benchmark=None, **fields):
    """Each of `points` has the arguments of `point`. `split` counts prefill and decode workers."""
    settings = Benchmark(**benchmark or {})
    roles = ["prefill"] * split[0] + ["decode"] * split[1]
    return {
        "version": 1,
        "name": name,
        "status": "passed",
        "model": "m",
        "workers": [{"role": role, "model": "m"} for role in roles],
        "benchmark": {
            "settings": json.loads(settings.model_dump_json()),
            "points": [point(settings, **each) for each in points],
        },
    } | fields


def plots_in(page):
    """Returns the root element of each SVG in a report."""
    found = re.findall(r"data:image/svg\+xml;base64,([\w+/=]+)", page)
    return [ElementTree.fromstring(base64.b64decode(each)) for each in found]


def texts(element, group=""):
    """Returns the texts in the groups whose ids start so, such as `xtick` or `legend`."""
    groups = [each for each in element.iterfind(".//{*}g") if each.get("id", "").startswith(group)]
    parents = groups if group else [element]
    return [text.text for parent in parents for text in parent.iterfind(".//{*}text")]
