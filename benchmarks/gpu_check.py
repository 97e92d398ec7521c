"""Check the GPU path on this machine: the CUDA tests, and then the step benchmark."""

import argparse
import datetime
import subprocess
import sys
import time
from pathlib import Path

import torch

import flad
from flad.utils.data.workers import usable_cores

ROOT = Path(__file__).resolve().parent.parent


def run(*arguments: str) -> tuple[int, list[str]]:
    """Run Python, showing its output as it comes. Return its exit code and that output."""
    command, lines = [sys.executable, "-u", *arguments], []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return process.returncode, lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", default=str(min(8, usable_cores())), help="tests at a time")
    jobs, started = parser.parse_args().jobs, time.monotonic()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here, so there is nothing to check.")
    files = "tests/test_cuda.py", "tests/test_cuda_graphs.py"
    failed, tests = run("-m", "pytest", "-q", "--tb=short", "-n", jobs, *files)
    if failed:
        sys.exit('A CUDA test failed. Until it passes, set "cuda_graph" and "compile" to false.')
    failed, figures = run("benchmarks/speed.py", "--rounds", "3", "--sharing", "0")
    if not failed:
        print(f"For the results page: flad-cil {flad.__version__}, {datetime.date.today()}.")
        print(f"CUDA tests: {tests[-1]}. The whole check: {time.monotonic() - started:.0f} s.")
        print(*figures, sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
