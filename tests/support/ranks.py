"""Finds the processes of a worker's ranks."""

import psutil


def process_of_rank(worker_pid, index):
    (rank,) = (
        child
        for child in psutil.Process(worker_pid).children()
        if any(word.endswith(f"/rank-{index}") for word in child.cmdline())
    )
    return rank
