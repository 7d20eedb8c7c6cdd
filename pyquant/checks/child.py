"""Running generators in child processes, so that a crash ends its child alone."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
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

Job = Callable[[], Iterator[Any]]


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


class _Child:
    def __init__(self, job: Job) -> None:
        self._pid, self._pipe, self._wait = _start(job)
        self._heard, self._is_hung, self._has_ended = time.monotonic(), False, False

    def attend(self, listen: Callable[[Any], None]) -> str | None:
        """Passes on each message. Returns why the child ended before its job did, if it did."""
        try:
            while self._pipe.peek(1):  # type: ignore[attr-defined]
                listen(pickle.load(self._pipe))
                self._heard = time.monotonic()
        except BaseException:
            self.stop()
            raise
        finally:
            self._has_ended = True
            self._pipe.close()
            status = self._wait()
        if not status:
            return None
        return f"it hung for {SILENCE_LIMIT:g} s" if self._is_hung else f"it crashed with {_cause(status)}"

    def stop(self) -> None:
        if not self._has_ended:
            with contextlib.suppress(OSError):  # it may have ended just now
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def stop_if_hung(self) -> None:
        if time.monotonic() - self._heard > SILENCE_LIMIT:
            self._is_hung = True
            self.stop()


def in_children(jobs: list[tuple[Job, Callable[[Any], None]]]) -> list[str | None]:
    """Runs each job in a child, and gives its listener what it yields. Returns each crash, or None."""
    children: list[_Child] = []
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            # All start before any thread does: under qemu, a fork made among threads cannot start its own.
            children.extend(_Child(job) for job, _ in jobs)
            ends = [pool.submit(child.attend, job[1]) for child, job in zip(children, jobs, strict=True)]
            while wait(ends, timeout=0.1).not_done:
                for child in children:
                    child.stop_if_hung()
        finally:
            for child in children:  # so that Ctrl-C does not wait for them
                child.stop()
    return [end.result() for end in ends]
