"""Running a generator in a child process, so that a crash ends the child alone."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

SILENCE_LIMIT = 300.0  # seconds without a message, after which the child counts as hung

_WINDOWS_FAULTS = {0xC0000005: "an access violation", 0xC000001D: "an illegal instruction"}
_SIGNALS = {
    "SIGSEGV": "a bad memory access",
    "SIGBUS": "a bad memory access",
    "SIGILL": "an illegal instruction",
}
_SERVE = (
    f"import pickle, sys; sys.path = pickle.load(sys.stdin.buffer); import {__name__} as c; c._serve_stdin()"
)

_STARTING = threading.Lock()  # or one child could inherit another's pipe, and hold it open

Job = Callable[[], Iterator[Any]]


class Crash(Exception):
    """The child ended before its job did."""


def _serve(job: Job, pipe: IO[bytes]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    faulthandler.disable()
    for message in job():
        pickle.dump(message, pipe)
        pipe.flush()


def _serve_stdin() -> None:
    _serve(pickle.load(sys.stdin.buffer), sys.stdout.buffer)


def _spawn(job: Job) -> tuple[int, IO[bytes], Callable[[], int]]:
    child = subprocess.Popen([sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin and child.stdout
    with child.stdin:
        child.stdin.write(pickle.dumps(sys.path) + pickle.dumps(job))
    return child.pid, child.stdout, child.wait


def _fork(job: Job) -> tuple[int, IO[bytes], Callable[[], int]]:
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        # Python warns of other threads, but the job never takes their locks.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            os.close(reading)
            _serve(job, os.fdopen(writing, "wb"))
            os._exit(0)
        except BrokenPipeError:
            pass
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    return pid, os.fdopen(reading, "rb"), lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


# Under qemu a fork stays emulated, where a new program would silently run on the real CPU.
_start = _fork if sys.platform == "linux" else _spawn


def _cause(status: int) -> str:
    if status < 0:
        name = signal.Signals(-status).name
        return f"{_SIGNALS[name]} ({name})" if name in _SIGNALS else name
    return _WINDOWS_FAULTS.get(status, f"exit status {status}; see standard error")


def in_child(job: Job, cancelled: threading.Event) -> Iterator[Any]:
    """Yields what `job()` yields. Raises Crash if its process dies or hangs, or once `cancelled` is set."""
    with _STARTING:
        pid, pipe, wait = _start(job)
    heard, ended, hung = time.monotonic(), threading.Event(), threading.Event()

    def stop() -> None:
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def watch() -> None:
        while not ended.wait(0.1):
            if time.monotonic() - heard > SILENCE_LIMIT:
                hung.set()
            if hung.is_set() or cancelled.is_set():
                return stop()

    threading.Thread(target=watch, daemon=True).start()
    try:
        while pipe.peek(1):  # type: ignore[attr-defined]
            yield pickle.load(pipe)
            heard = time.monotonic()
    except BaseException:
        stop()
        raise
    finally:
        ended.set()
        pipe.close()
        status = wait()
    if status:
        raise Crash(
            f"it hung for {SILENCE_LIMIT:g} s" if hung.is_set() else f"it crashed with {_cause(status)}"
        )
