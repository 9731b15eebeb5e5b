"""Forked iteration, in a process of its own, since only one that uavcv has configured forks."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or (os.process_cpu_count() or 1) < 2, reason="needs fork and two cores"
)
PRELUDE = """
import os, warnings
from uavcv.core.forks import imap_forked, map_images, pair_forked
from uavcv.core.runtime import configure_process
configure_process()
"""


def run_script(script):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_results_are_in_order_and_workers_run_the_full_chunks_of_a_large_input():
    result = run_script("""
results = list(imap_forked(lambda n: (n, os.getpid()), range(42), lambda n: 1000))
assert [n for n, _ in results] == list(range(42))
assert [pid == os.getpid() for _, pid in results] == [True] * 10 + [False] * 30 + [True] * 2
assert len({pid for _, pid in results}) <= 5
""")
    assert result.returncode == 0, result.stderr


def test_jobs_and_results_larger_than_a_pipe_do_not_deadlock():
    result = run_script("""
jobs = [bytes([n]) * 3_000_000 for n in range(12)]
assert list(imap_forked(bytes, jobs, len)) == jobs
""")
    assert result.returncode == 0, result.stderr


def test_killed_worker_is_an_error():
    result = run_script("""
list(imap_forked(lambda n: n == 3 and os.kill(os.getpid(), 9), range(20), lambda n: 10**6))
""")
    assert "a worker was killed" in result.stderr


def test_warnings_and_errors_reach_the_parent_and_no_child_remains():
    result = run_script("""
def invert(n):
    warnings.warn(f"job {n}")
    return 1 / (2 - n)
try:
    for value in imap_forked(invert, range(9), lambda n: 10**6):
        print(value)
except ZeroDivisionError:
    os.wait()
""")
    assert result.stdout.split() == ["0.5", "1.0"] and "job 1" in result.stderr
    assert "ChildProcessError" in result.stderr


def test_pair_forked_keeps_state_in_one_child_and_relays_warnings():
    result = run_script("""
seen = []
def accumulate(request):
    warnings.warn(f"request {request}")
    seen.append(request)
    return sum(seen), os.getpid()
pairs = list(pair_forked(accumulate, "123456789", int, fork=True))
assert [(job, total) for job, (total, _) in pairs] == [
    (str(n), n * (n + 1) // 2) for n in range(1, 10)
]
assert len({pid for _, (_, pid) in pairs} - {os.getpid()}) == 1 and not seen
""")
    assert result.returncode == 0, result.stderr
    assert [result.stderr.count(f"request {n}") for n in range(1, 10)] == [1] * 9


@pytest.mark.parametrize(
    "results",
    ["pair_forked(abs, range(9), int, True)", "imap_forked(abs, range(9), lambda n: 10**6)"],
)
def test_workers_exit_when_their_parent_is_killed(results):
    # `run_script` returns only when every process has closed the inherited stdout.
    result = run_script(f"""
for index, _ in enumerate({results}):
    if index == 3:
        os.kill(os.getpid(), 9)
""")
    assert result.returncode == -9


def test_map_images_keeps_order_and_uses_threads_if_a_native_pool_runs():
    result = run_script("""
def list_pids():
    results = list(map_images(lambda n: (n, os.getpid()), range(101), 2))
    assert [n for n, _ in results] == list(range(101))
    return {pid for _, pid in results}
assert len(list_pids() - {os.getpid()}) == 2
import rasterio, numpy
with rasterio.MemoryFile().open(
    driver="GTiff", width=512, height=512, count=1, dtype="uint8", compress="deflate", num_threads=2
) as file:
    file.write(numpy.ones((1, 512, 512), "uint8"))
assert list_pids() == {os.getpid()}
""")
    assert result.returncode == 0, result.stderr


def test_map_images_lets_children_finish_their_jobs_when_closed():
    result = run_script("""
import time
def run_job(n):
    os.write(1, b"(")
    time.sleep(0.02)
    os.write(1, b")")
next(results := map_images(run_job, range(1000), 2))
results.close()
os.wait()
""")
    assert result.stdout.count("(") == result.stdout.count(")") < 1000
    assert "ChildProcessError" in result.stderr
