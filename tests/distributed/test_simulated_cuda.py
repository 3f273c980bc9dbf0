"""Runs the tests of the GPU path on simulated CUDA, which a process must install before it imports torch."""

import pytest

from tests.ranks import ROOT, Process
from tests.simulated import shim


@pytest.mark.parametrize("tests", ["test_gpu.py", "simulated"])
def test_on_simulated_cuda(tests, request, tmp_path):
    try:
        shim.build()
    except shim.Unavailable as reason:
        pytest.skip(str(reason))
    options = ["-q", "--tb=short", "-pno:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    options += ["--thorough"] * request.config.getoption("thorough")
    process = Process(["-m", "pytest", ROOT / "tests" / tests, *options], SIMULATED_GPUS="2")
    assert process.wait(900) == 0, process.output
    assert " skipped" not in process.output.splitlines()[-1]
