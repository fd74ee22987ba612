"""`sample` over several devices and processes agrees with one device."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sampler_support import KEY, build_regression_problem, regression_logdensity

import rhmc_jax as rhmc

pytestmark = pytest.mark.slow


def start_process(*arguments):
    script = Path(__file__).with_name("sharded_sample.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def assert_matches_single_device(processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    runs = [json.loads(output.splitlines()[-1]) for output in outputs]
    assert all(run == runs[0] for run in runs)
    args, mean, sd = build_regression_problem(1000, 3, 1.0)
    single_device = rhmc.sample(KEY, regression_logdensity, np.zeros(4), args=args)
    for run in runs[0]:
        mcse = np.array(run["mcse"])
        assert np.all(np.abs(run["mean"] - mean) < 5 * mcse)
        assert np.all(
            np.abs(np.array(run["mean"]) - single_device.mean)
            < 5 * np.hypot(mcse, single_device.mcse)
        )
        assert np.all(np.abs(run["sd"] - sd) < 5 * mcse)
        assert np.all(np.abs(run["mean"] - (mean + 0.1 * sd)) > 5 * mcse)


def test_four_virtual_devices():
    assert_matches_single_device([start_process(4)])


def test_two_processes_over_loopback():
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    assert_matches_single_device([start_process(2, address, process) for process in range(2)])
