"""The `EngineFactory` of a worker that starts its own vLLM."""

import importlib.util
import os
import sys
from functools import partial

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.interface import Engine, EngineContext
from pdmesh.errors import StartupError
from pdmesh.integrations.vllm import support
from pdmesh.integrations.vllm.arguments import to_environment


def make_engine(settings: WorkerSettings, context: EngineContext) -> Engine:
    if not importlib.util.find_spec("vllm"):
        raise StartupError(
            f"--engine vllm needs vLLM, and {sys.executable} doesn't have it; set --engine-python "
            "to an interpreter that has both vLLM and pdmesh"
        )
    os.environ.update(to_environment(settings, os.environ))  # vLLM reads some as it is imported.
    os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")  # scheduler.py reads the counts.
    import vllm

    support.check_version(vllm.__version__, settings.allow_untested_engine)
    from pdmesh.integrations.vllm.engine import VllmEngine
    from pdmesh.integrations.vllm.startup import started_vllm

    return VllmEngine(settings, context, partial(started_vllm, settings))
