"""The servers that the comparisons measure. Each one runs only during its own turns."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from precisions import Precision, gguf
from servers import THIS_CHECKOUT, Server, free_port, running, thread_cpu_seconds

from pdmesh.runtime.cores import divide_cores, this_machine

Turn = Callable[[], AbstractContextManager[str]]
"""Entering a turn gives the server's URL, and leaving it frees the cores."""

SPIN_WATCH_S = 2.0
SPIN_SHARE = 0.2
"""A thread of an idle server is taken to be polling if it uses this share of a core."""
LOWEST_PRIORITY = 19


@contextmanager
def _fresh_server(command: list[str], ready_path: str) -> Iterator[str]:
    with running(command, ready_path) as server:
        yield server.url


def pdmesh_turn(model: str, precision: Precision, *options: str) -> Turn:
    """All other settings are the defaults."""
    command = THIS_CHECKOUT.pdmesh("up", "--model", model, *precision.options, *options)
    return partial(_fresh_server, command, "/ready")


def llama_turn(peers_dir: Path, model: str, gguf_type: str, batch_size: int | None = None) -> Turn:
    command = [str(peers_dir / "llama/llama-server"), "-m", gguf(peers_dir, model, gguf_type)]
    # Prompts never repeat, so saving them to the prompt cache would only slow the server.
    command += f"-t {this_machine().num_threads} -np 8 -c 16384 --cache-ram 0".split()
    if batch_size:
        command += ["-b", str(batch_size), "-ub", str(batch_size)]
    return partial(_fresh_server, command, "/health")


def start_vllm(
    programs: Path, model: str, dtype: str, stack: ExitStack, variables: Sequence[str] = ()
) -> list[Server]:
    """Returns a prefill and a decode server with vLLM's own connector."""
    workers = []
    for share in divide_cores(this_machine(), [1, 1]):
        command = _vllm_worker_command(programs, model, dtype, str(share.cpus), variables)
        worker = stack.enter_context(running(command, "/health"))
        _deprioritise_polling_threads(worker)
        workers.append(worker)
    return workers


def routed_turn(programs: Path, workers: list[Server], stack: ExitStack) -> Turn:
    """Each turn has a new vllm-router, since one may not survive being frozen."""
    prefill, decode = workers
    command = [str(programs / "vllm-router"), "--vllm-pd-disaggregation", "--host", "127.0.0.1"]
    command += ["--prefill", prefill.url, "--decode", decode.url]
    command += ["--prometheus-host", "127.0.0.1", "--worker-startup-check-interval", "1"]
    thawed = frozen_between_turns(workers, stack)

    @contextmanager
    def turn() -> Iterator[str]:
        metrics = ["--prometheus-port", str(free_port())]
        with thawed(), _fresh_server([*command, *metrics], "/health") as url:
            yield url

    return turn


def frozen_between_turns(servers: list[Server], stack: ExitStack) -> Turn:
    """vLLM is slow to start, so it lives as long as `stack`. Clients use the first server."""
    processes = [process for server in servers for process in server.processes()]

    def for_each_process(action: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # A server that has died fails its requests.
                action(process)

    @contextmanager
    def turn() -> Iterator[str]:
        for_each_process(psutil.Process.resume)
        try:
            yield servers[0].url
        finally:
            for_each_process(psutil.Process.suspend)

    for_each_process(psutil.Process.suspend)
    stack.callback(for_each_process, psutil.Process.resume)
    return turn


def _vllm_worker_command(
    programs: Path, model: str, dtype: str, cpus: str, variables: Sequence[str]
) -> list[str]:
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    command = ["taskset", "-c", cpus, "env", "VLLM_NO_USAGE_STATS=1"]
    command += ["VLLM_HOST_IP=127.0.0.1", "VLLM_CPU_KVCACHE_SPACE=1"]
    command += [f"VLLM_CPU_OMP_THREADS_BIND={cpus}", *variables]
    command += [f"VLLM_NIXL_SIDE_CHANNEL_PORT={free_port()}", str(programs / "python")]
    command += ["-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1"]
    command += ["--model", model, "--dtype", dtype, "--enforce-eager"]
    command += ["--max-model-len", "2048", "--kv-transfer-config", json.dumps(connector)]
    return command


def _deprioritise_polling_threads(worker: Server) -> None:
    """Threads that poll even while the worker is idle would otherwise take half of its core."""
    processes = worker.processes()
    main_threads = {process.pid for process in processes}
    before = thread_cpu_seconds(processes)
    time.sleep(SPIN_WATCH_S)
    for thread, seconds in thread_cpu_seconds(processes).items():
        is_polling = seconds - before.get(thread, 0) > SPIN_SHARE * SPIN_WATCH_S
        if is_polling and thread not in main_threads:
            os.setpriority(os.PRIO_PROCESS, thread, LOWEST_PRIORITY)
