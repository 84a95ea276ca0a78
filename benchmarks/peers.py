"""The servers that `compare.py` measures, each as a way to have it answer for one turn."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from servers import free_port, pdmesh_up, running

from pdmesh.launch.cores import share_out, this_machine

Turn = Callable[[], AbstractContextManager[str]]
"""Gives the server's URL, and leaves the cores free afterwards."""

AUTO, NEVER, LLAMA, VLLM = "pdmesh, `auto`", "pdmesh, `never`", "llama-server", "vLLM, 1 + 1"
TUNED = ["--set", "gateway.local_prefill=auto", "--set", "decode.hold_first_token=true"]
LLAMA_BATCHES = [64, 16, 8]
SPIN_WATCH_S, SPIN_SHARE = 2.0, 0.2


def llama_with(batch: int) -> str:
    return f"{LLAMA} `-b {batch}`"


def gguf(folder: Path, model: str, kind: str) -> str:
    return str(folder / f"{Path(model).name}-{kind}.gguf")


@contextmanager
def afresh(command: list[str], ready_path: str) -> Iterator[str]:
    with running(command, ready_path) as server:
        yield server.url


def pdmesh_turns(model: str) -> dict[str, Turn]:
    return {
        AUTO: partial(afresh, pdmesh_up(model, *TUNED), "/ready"),
        NEVER: partial(afresh, pdmesh_up(model), "/ready"),
    }


def llama_turns(folder: Path, model: str) -> dict[str, Turn]:
    command = [str(folder / "llama/llama-server"), "-m", gguf(folder, model, "F16")]
    # Prompts never repeat, so saving them to its prompt cache would only slow it.
    command += f"-t {this_machine().num_threads} -np 8 -c 16384 --cache-ram 0".split()
    options = {LLAMA: ""} | {llama_with(b): f"-b {b} -ub {b}" for b in LLAMA_BATCHES}
    return {
        name: partial(afresh, [*command, *own.split()], "/health") for name, own in options.items()
    }


def vllm_turn(folder: Path, model: str, dtype: str, stack: ExitStack) -> Turn:
    """It takes minutes to start, so it lasts as long as `stack`, and is frozen between turns."""
    programs, workers = folder / "vllm/bin", []
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    for share in share_out(this_machine(), [1, 1]):
        command = ["taskset", "-c", str(share.cpus), "env", "VLLM_NO_USAGE_STATS=1"]
        command += ["VLLM_HOST_IP=127.0.0.1", "VLLM_CPU_KVCACHE_SPACE=1"]
        command += [f"VLLM_CPU_OMP_THREADS_BIND={share.cpus}"]
        command += [f"VLLM_NIXL_SIDE_CHANNEL_PORT={free_port()}", str(programs / "python")]
        command += ["-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1"]
        command += ["--model", model, "--dtype", dtype, "--enforce-eager"]
        command += ["--max-model-len", "2048", "--kv-transfer-config", json.dumps(connector)]
        workers.append(stack.enter_context(running(command, "/health")))
        _yield_while_spinning(_family(workers[-1].pid))
    command = [str(programs / "vllm-router"), "--vllm-pd-disaggregation", "--host", "127.0.0.1"]
    command += ["--prefill", workers[0].url, "--decode", workers[1].url]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    router = stack.enter_context(running(command, "/health"))
    processes = [process for server in (*workers, router) for process in _family(server.pid)]

    def each(action: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # A server that has gone fails its requests.
                action(process)

    @contextmanager
    def turn() -> Iterator[str]:
        each(psutil.Process.resume)
        try:
            yield router.url
        finally:
            each(psutil.Process.suspend)

    each(psutil.Process.suspend)
    stack.callback(each, psutil.Process.resume)
    return turn


def _family(pid: int) -> list[psutil.Process]:
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def _yield_while_spinning(processes: list[psutil.Process]) -> None:
    """Threads that poll while it is idle would take half of its core."""

    def used() -> dict[int, float]:
        return {t.id: t.user_time + t.system_time for p in processes for t in p.threads()}

    before, mains = used(), {process.pid for process in processes}
    time.sleep(SPIN_WATCH_S)
    for thread, seconds in used().items():
        if thread not in mains and seconds - before.get(thread, 0) > SPIN_SHARE * SPIN_WATCH_S:
            os.setpriority(os.PRIO_PROCESS, thread, 19)
