"""Has vLLM's CPU build run as it does by default on a GPU.

It then schedules each step before the last has ended. With TRITON_INTERPRET it can also use its
second model runner, whose Triton kernels run in the interpreter.
"""

import os
import re
import sys
from types import SimpleNamespace

if os.environ.get("TRITON_INTERPRET"):
    from triton.backends import backends

    # vLLM looks for a back end of this name, and the interpreter uses none.
    backends["cpu"] = SimpleNamespace(driver=None)

if re.search(r"pdmesh\.services|multiprocessing\.spawn", " ".join(sys.orig_argv)):
    from vllm.config import SchedulerConfig
    from vllm.platforms.cpu import CpuPlatform

    real_update = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        real_update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)
    real_choice = SchedulerConfig.get_scheduler_cls

    def get_scheduler_cls(config):
        print("scheduling with", real_choice(config).__name__, flush=True)
        return real_choice(config)

    SchedulerConfig.get_scheduler_cls = get_scheduler_cls

    if os.environ.get("TRITON_INTERPRET"):
        from vllm.v1.worker.gpu.metrics import logits

        # The interpreter has no libdevice, with which the second runner counts NaNs.
        logits.libdevice = SimpleNamespace(isnan=lambda values: values != values)
