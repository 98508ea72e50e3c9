"""NVIDIA's assembler accepts the kernels, which the emulator cannot show. It needs ptxas on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpu_devices
from support.gpu_emulator import TARGETS, EmulatedDevice

from ropewalk.backends.cuda import self_check
from ropewalk.backends.cuda.jit import compile_ptx

pytestmark = pytest.mark.skipif(not shutil.which("ptxas") or gpu_devices.HAS_GPU, reason="needs ptxas, and no GPU")


def assemble_kernels(device, directory):
    """Return ptxas's report on each kernel that `device` has loaded."""
    target = device.target
    architecture = target.architecture if target.has_wgmma else f"sm_{target.capability}"
    reports = []
    for module in device.traces.values():
        (directory / "kernel.ptx").write_text(compile_ptx(target, module))
        command = ["ptxas", "-v", "-arch", architecture, "kernel.ptx"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        reports.append(result.stderr)
    return reports


def test_self_check_kernels_assemble_with_pipelined_wgmma(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPEWALK_HOME", str(tmp_path))
    device = EmulatedDevice()
    self_check.validate_device(device)
    reports = assemble_kernels(device, tmp_path)
    assert len(reports) >= 6
    assert not any("Performance Loss" in report for report in reports)


@pytest.mark.matrix
@pytest.mark.parametrize("target_name", TARGETS)
def test_every_tested_kernel_assembles(target_name, tmp_path):
    """Runs the other tests of this directory on one emulated target, in a process that then assembles their kernels."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, target_name, tmp_path], check=True, env=environment)


if __name__ == "__main__":
    emulator = EmulatedDevice(TARGETS[sys.argv[1]])
    gpu_devices.get_emulator = lambda _: emulator
    assert pytest.main(["-q", str(Path(__file__).parent), "--ignore", __file__, "-k", "not devices"]) == 0
    assert len(assemble_kernels(emulator, Path(sys.argv[2]))) > 100
