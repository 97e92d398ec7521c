"""The GPU tests on the pretend GPU, which needs a process to itself."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the real GPU")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it asks which kernels CUDA has")
def test_the_gpu_tests_pass_on_a_pretend_gpu():
    files = ["tests/test_cuda.py", "tests/test_cuda_graphs.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "pretend_gpu", *files]
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
