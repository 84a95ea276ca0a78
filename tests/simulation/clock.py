"""An event loop on which time is a number, and whole processes can be frozen."""

import asyncio
import contextvars
import heapq
import itertools

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, name):
        self.name = name
        self.is_dead = self.is_frozen = self.is_cut_off = False
        self.deferred = []
        self.tasks = {}

    @property
    def is_silent(self):
        return self.is_frozen or self.is_cut_off

    def spawn(self, coroutine):
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self.tasks[task] = None
        task.add_done_callback(self._on_end)
        return task

    def _on_end(self, task):
        del self.tasks[task]
        if not task.cancelled() and task.exception():
            task.get_loop().call_exception_handler({"exception": task.exception()})

    def thaw(self):
        self.is_frozen = False
        asyncio.get_running_loop()._ready.extend(self.deferred)
        self.deferred = []


def later(delay_s, callback, *arguments):
    """Runs the callback outside any process, as a network or a NIC would."""
    loop = asyncio.get_running_loop()
    loop.call_later(delay_s, callback, *arguments, context=loop.outside)


class Task(asyncio.Task):
    """Its hash is a serial number, so that sets of tasks have the same order in every run."""

    def __init__(self, coroutine, loop, context):
        self._number = next(loop.numbers)
        super().__init__(coroutine, loop=loop, context=context)

    def __hash__(self):
        return self._number


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.numbers = itertools.count()
        self.outside = contextvars.Context()
        self.set_task_factory(lambda loop, coroutine, context=None: Task(coroutine, loop, context))

    def time(self):
        return self.now

    def _write_to_self(self):
        pass

    def _run_once(self):
        ready = self._ready
        timers = self._scheduled
        self.now += 1e-6
        while timers and (not ready or timers[0].when() <= self.now):
            timer = heapq.heappop(timers)
            if not timer.cancelled():
                self.now = max(self.now, timer.when())
                ready.append(timer)
        assert ready, "everything waits, and no timer is set"
        for _ in range(len(ready)):
            handle = ready.popleft()
            if not handle.cancelled():
                process = handle._context.get(PROCESS)
                if process and process.is_frozen:
                    process.deferred.append(handle)
                else:
                    handle._run()
