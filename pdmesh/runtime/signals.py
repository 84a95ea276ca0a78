"""Keeps Ctrl-C from printing tracebacks, and a child from outliving its parent.

A process imports this module before anything slow, so it must stay quick to import.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1


def die_on_sigint() -> None:
    """Makes SIGINT end the process silently, as suits one that has nothing to clean up yet.

    A KeyboardInterrupt in the middle of an import may be printed, lost or become another error.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def raise_on_sigint() -> None:
    """Undoes `die_on_sigint`. Neither has any effect where the signal is ignored."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def dying_on_sigint() -> Iterator[None]:
    die_on_sigint()
    try:
        yield
    finally:
        raise_on_sigint()


@contextmanager
def sigint_blocked() -> Iterator[None]:
    """A process that is started in this block gets no SIGINT until it unblocks the signal.

    Python would otherwise print a traceback for one that came before the program's first line.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, even if this process is stopped.

    The calling thread, and the parent's thread that started the process, must both live on.
    """
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
