"""pdmesh's hooks fit vLLM's source: the release that the tests run, and the newest."""

import ast
import zipfile

import pytest
from packaging.utils import parse_wheel_filename

from tests.support.needs import need
from tests.vllm.support import NEWEST_WHEELS, PYTHON, ROOT

OURS = ROOT / "pdmesh/integrations/vllm"
CONNECTOR_BASE = "vllm/distributed/kv_transfer/kv_connector/v1/base.py"
LOGITS_INTERFACE = "vllm/v1/worker/gpu/sample/logits_processor/interface.py"
PLUGIN_INTERFACE = "vllm/plugins/endpoint_plugins/interface.py"
# These belong to the first model runner, whose processors the running tests call.
FIRST_RUNNER_HOOKS = {"is_argmax_invariant", "update_state"}


@pytest.fixture(scope="module", params=["installed", "newest"])
def source(request):
    """Returns the folder that has the package `vllm`."""
    if request.param == "installed":
        return next(PYTHON.parents[1].glob("lib/*/site-packages"))
    wheels = list(NEWEST_WHEELS.glob("*.whl"))
    need(wheels, "the newest vLLM; run `python -m tests.vllm.download`")
    return zipfile.Path(max(wheels, key=lambda wheel: parse_wheel_filename(wheel.name)[1]))


def methods_of(path, *class_names):
    classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    return {
        node.name: node
        for found in classes
        if found.name in class_names
        for node in found.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }


def signature(method):
    arguments = method.args
    names = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    return type(method), names, bool(arguments.kwarg)


def is_abstract(method):
    return "abstractmethod" in map(ast.unparse, method.decorator_list)


def public(methods):
    return {name for name in methods if not name.startswith("_")}


def test_the_connector_has_every_required_hook_and_each_with_vllms_signature(source):
    ours = methods_of(OURS / "connector.py", "PdmeshConnector")
    theirs = methods_of(source / CONNECTOR_BASE, "KVConnectorBase_V1", "SupportsHMA")
    assert {name for name in theirs if is_abstract(theirs[name])} <= set(ours)
    hooks = public(ours) | {"__init__"}
    assert len(hooks) > 10
    assert {name: signature(ours[name]) for name in hooks} == {
        name: signature(theirs[name]) for name in hooks
    }


def test_the_sampler_takes_what_the_second_model_runner_passes(source):
    ours = methods_of(OURS / "logits.py", "Sampler")
    theirs = methods_of(source / LOGITS_INTERFACE, "LogitsProcessor")
    assert {name for name in theirs if is_abstract(theirs[name])} <= set(ours)
    for name in public(ours) - FIRST_RUNNER_HOOKS:
        assert signature(ours[name]) == signature(theirs[name])
    assert signature(ours["__init__"])[1][:-1] == signature(theirs["__init__"])[1]


def test_the_scheduler_can_hold_a_running_request_back_and_counts_its_nans(source):
    scheduler = methods_of(source / "vllm/v1/core/sched/scheduler.py", "Scheduler")
    assert "< request.next_decode_eligible_step" in ast.unparse(scheduler["schedule"])
    assert "request.num_nans_in_logits =" in ast.unparse(scheduler["update_from_output"])


def test_the_plugin_is_an_endpoint_plugin(source):
    ours = methods_of(OURS / "plugin.py", "JoinPlugin")
    theirs = methods_of(source / PLUGIN_INTERFACE, "EndpointPlugin")
    assert {name: signature(ours[name]) for name in ours} == {
        name: signature(theirs[name]) for name in theirs
    }


def test_every_name_that_pdmesh_imports_from_vllm_exists(source):
    nodes = [node for path in OURS.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    missing = []
    for node in imports:
        path = node.module.replace(".", "/")
        # Only a release that has the first model runner is asked for its processors.
        if not path.startswith("vllm") or path == "vllm/v1/sample":
            continue
        files = [source / f"{path}.py", source / f"{path}/__init__.py"]
        text = "".join(file.read_text() for file in files if file.exists())
        for name in (alias.name for alias in node.names):
            is_module = (source / f"{path}/{name}.py").exists()
            if not (name in text or is_module):
                missing.append(f"{node.module}.{name}")
    assert not missing
