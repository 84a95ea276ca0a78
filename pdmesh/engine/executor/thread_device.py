"""Makes a rank's GPU the current device of every thread in its process.

CUDA keeps a current device for each thread, which starts as GPU 0. A thread that used it would open
a context there, in memory that another rank's pools were sized to use.
"""

import sys
import threading

import torch


def use_on_every_thread(device: torch.device) -> None:
    """It covers the calling thread, and each thread that Python starts from now on."""
    if device.type != "cuda":
        return

    def on_thread_start(*_: object) -> None:
        sys.setprofile(None)
        torch.cuda.set_device(device)

    torch.cuda.set_device(device)
    # This is Python's one hook into every new thread, whichever library or pool starts it.
    threading.setprofile(on_thread_start)
