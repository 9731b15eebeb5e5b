"""Measurement of the time and peak memory of shell commands.

Environment variables:
    CLOCK=cpu: Report CPU time instead of wall time, for a machine that is not idle.
    ROUNDS: The number of interleaved runs, instead of each part's own.
    BASELINE: A directory with another version's `uavcv` package, which `print_costs` also runs.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

WORK_DIRECTORY = Path(__file__).resolve().parent / "work"
PEER = f"python {WORK_DIRECTORY.with_name('peers.py')}"
# The CPU detection peers need an older PyTorch, so `make bench` gives them their own interpreter.
DETECTION_PEER = f"{os.getenv('PEER_PYTHON', 'python')} {WORK_DIRECTORY.with_name('peers.py')}"
ENVIRONMENT = os.environ | {
    "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode, as the peers do.
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "XDG_CACHE_HOME": str(WORK_DIRECTORY / "cache"),
    "YOLO_CONFIG_DIR": str(WORK_DIRECTORY),
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "ORT_DISABLE_TELEMETRY": "1",
}
# A child's peak memory starts at its parent's, so a small intermediate process runs the command.
_TIMER_SCRIPT = """
import os, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(["bash", "-o", "pipefail", "-c", sys.argv[1]], stdout=sys.stderr, check=True)
seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime if os.getenv("CLOCK") == "cpu" else seconds, usage.ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float

    @property
    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{self.megabytes:.0f}"]


def _capture_output(command: list[str]) -> str:
    result = subprocess.run(
        command, cwd=WORK_DIRECTORY, env=ENVIRONMENT, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{command[-1]}\n{result.stderr[-3000:]}")
    return result.stdout


def measure_command(command: str) -> Cost:
    seconds, kibibytes = map(
        float, _capture_output([sys.executable, "-c", _TIMER_SCRIPT, command]).split()
    )
    return Cost(seconds, kibibytes * 1024 / 1e6)


def measure_clean_run(command: str, directory: str = ".") -> Cost:
    """Measure `command` after deleting earlier outputs and flushing pending disk writes."""
    measure_command(f"cd {directory}; rm -rf out out.*; sync")
    return measure_command(f"cd {directory}; {command}")


def measure_interleaved(commands: dict[str, str], round_count: int = 3) -> dict[str, Cost]:
    """Return each command's median time and peak memory. Runs are interleaved to cancel drift."""
    runs = zip(
        *(
            [measure_clean_run(command) for command in commands.values()]
            for _ in range(int(os.getenv("ROUNDS", round_count)))
        ),
        strict=True,
    )
    return {
        name: Cost(
            statistics.median(c.seconds for c in run_costs), max(c.megabytes for c in run_costs)
        )
        for name, run_costs in zip(commands, runs, strict=True)
    }


def print_comparison(jobs: dict[str, tuple[str, str]], peer: str, round_count: int = 3) -> None:
    """Print a table that compares the uavcv command and the peer command of each job."""
    rows = []
    for name, commands in jobs.items():
        uavcv_cost, peer_cost = measure_interleaved(
            dict(zip("ab", commands, strict=True)), round_count
        ).values()
        rows.append(
            [
                name,
                *uavcv_cost.cells,
                *peer_cost.cells,
                f"{peer_cost.seconds / uavcv_cost.seconds:.1f}",
            ]
        )
    print_table(["Job", "uavcv, seconds", "MB", f"{peer}, seconds", "MB", "Ratio"], rows)


def print_costs(commands: list[str]) -> None:
    """Print a table with one run of each command."""
    baseline = os.getenv("BASELINE")

    def measure_row(command: str) -> list[str]:
        cost = measure_clean_run(command)
        row = [f"`{command}`".replace("|", r"\|"), *cost.cells]
        if baseline:
            path = shlex.quote(str(Path(baseline).resolve()))
            baseline_cost = measure_clean_run(f"export PYTHONPATH={path}; {command}")
            row += [*baseline_cost.cells, f"{baseline_cost.seconds / cost.seconds:.1f}"]
        return row

    baseline_header = ["Baseline, seconds", "Peak MB", "Ratio"] if baseline else []
    print_table(["Command", "Seconds", "Peak MB", *baseline_header], map(measure_row, commands))


def evaluate_predictions(arguments: str) -> dict[str, Any]:
    return json.loads(_capture_output(["bash", "-c", f"uavcv eval --json {arguments}"]))


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print(flush=True)
