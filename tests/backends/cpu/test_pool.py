"""The thread pool: concurrent callers, fork, idleness, and a hostile floating-point mode."""

import ctypes
import os
import platform
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.backends.cpu.runtime import executable

X = np.arange(2**20, dtype=np.float32)
double = nc.jit(lambda x: x + x)


def run_python(code):
    prelude = "import os, numpy as np, narrowcast as nc\nnc.set_num_threads(3)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_many_callers_at_once(set_threads):
    set_threads(3)

    def peaks(x):
        return (x * 2)[::-1].reshape(-1, 64).max(0)

    compiled = nc.jit(peaks)

    def call(offset):
        return compiled(X + offset).tolist() == peaks(X + offset).tolist()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call, range(200)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_start_again_after_fork():
    output = run_python("""
        x = nc.asarray(np.ones(2**20, np.float32))
        (x + x).sum()
        if os.fork() == 0:
            print(float((x + x).sum()), len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        print(os.wait()[1], float((x + x).sum()))
    """)
    assert output == ["2097152.0", "3", "0", "2097152.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_go_to_sleep(set_threads):
    def running():
        tasks = os.listdir("/proc/self/task")
        with_state = (open(f"/proc/self/task/{task}/stat").read() for task in tasks)  # noqa: SIM115
        return sum(text.rpartition(")")[2].split()[0] == "R" for text in with_state)

    set_threads(3)
    double(X)
    deadline = time.monotonic() + 20
    while running() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert running() == 1


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR through glibc"
)
def test_flush_to_zero_in_the_process_changes_nothing(set_threads):
    set_threads(7)  # Threads that start now inherit the mode.
    libm, tiny = ctypes.CDLL("libm.so.6"), np.ones(2**20, np.uint32).view(np.float32)
    before, flushing, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(before)
    flushing[:] = [*before[:7], before[7] | 0x8040]
    libm.fesetenv(flushing)
    try:
        flushed, kept = tiny + tiny, double(tiny)
        libm.fegetenv(after)
    finally:
        libm.fesetenv(before)
    assert not flushed.view(np.uint32).any()
    assert (kept.to_bits() == 2).all()
    assert after[7] & 0x8040 == 0x8040


@pytest.mark.skipif(sys.platform == "win32", reason="uses SIGALRM")
@pytest.mark.parametrize("shape", [(), (100,)])
def test_a_loop_that_never_ends_can_be_interrupted(shape):
    output = run_python(f"""
        import signal
        spin = nc.jit(lambda x: nc.while_loop(lambda x: (x > 0).all(), lambda x: x * 1, x))
        spin(np.zeros({shape}))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            spin(np.ones({shape}))
        except KeyboardInterrupt:
            print("interrupted", spin(np.zeros({shape})).sum())
    """)
    assert output == ["interrupted", "0.0"]


@pytest.mark.skipif(sys.platform == "win32", reason="uses SIGALRM")
def test_one_long_kernel_can_be_interrupted_and_stops_working():
    """Left alone, the product would take hours."""
    output = run_python("""
        import signal, threading
        def product(x):
            return np.broadcast_to(x, (2**13, 2**22)) @ np.broadcast_to(x, (2**22, 2**13))
        def when_running(*_):
            if threading.active_count() > 1:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, when_running)
        signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
        try:
            nc.jit(product)(np.float16(1))
        except KeyboardInterrupt:
            for thread in set(threading.enumerate()) - {threading.main_thread()}:
                thread.join()
            print("interrupted", nc.sum(np.ones(2**20)))
    """)
    assert output == ["interrupted", "1048576.0"]


def test_a_long_run_gives_its_results_and_errors(monkeypatch):
    monkeypatch.setattr(executable, "LONG_RUN", 0)
    pick = nc.jit(lambda x, index: (x + x)[index])
    assert pick(X, np.array([3, -1])).tolist() == [6, 2 * X[-1]]
    with pytest.raises(IndexError, match="1048576"):
        pick(X, np.array([3, 2**20]))


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count(count):
    with pytest.raises(ValueError, match="number of threads"):
        nc.set_num_threads(count)


def test_a_result_too_large_for_memory():
    with pytest.raises(MemoryError, match="cannot allocate") as caught:
        np.broadcast_to(nc.asarray(1.0), (2**24, 2**24)).copy()
    assert isinstance(caught.value, nc.Error)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_kernels_load_into_a_fragmented_address_space():
    """With one free page here and the next 4 GB away, code must still reach its constants."""
    output = run_python("""
        import ctypes, mmap
        from narrowcast.backends.cpu.runtime.loader import Library
        code = nc.jit(np.tanh).lower(nc.asarray(np.ones(99), "bf16")).object
        libraries = [Library(code, "nc_tanh")]
        address = lambda block: ctypes.addressof(ctypes.c_char.from_buffer(block))
        unreserved = 0x4000
        gulf, pages = mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE | unreserved), []
        while not pages or address(pages[-1]) > address(gulf):
            pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        for page in pages[:3]:
            page.close()
            libraries.append(Library(code, "nc_tanh"))
        print(len(libraries))
    """)
    assert output == ["4"]
