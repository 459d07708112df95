"""The self-check's child process, with backends that are faulty in the ways that their names state."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from shapenas_trainables.methods.self_check import Workloads, run_checks

_measure_implementation = Workloads.measure_implementation
_avg_pool2d = functional.avg_pool2d


def avg_pool2d_with_wrong_gradient(features, *arguments, **options):
    result = _avg_pool2d(features, *arguments, **options)
    return result.detach() + 0.5 * (result - result.detach())


def measure_with_faults(workloads, implementation):
    backend = implementation.backend
    if backend == "crashing":
        os._exit(1)
    if backend == "raising":
        raise torch.AcceleratorError("the kernel does not compile")
    with pytest.MonkeyPatch.context() as patch:
        if backend == "wrong":
            patch.setattr(functional, "avg_pool2d", avg_pool2d_with_wrong_gradient)
        real_backend = "composed" if backend == "composed" else "torch"
        measurement = _measure_implementation(workloads, replace(implementation, backend=real_backend))
    return measurement._replace(step_seconds={"wrong": 1, "composed": 2, "torch": 3}[backend])


if __name__ == "__main__":
    Workloads.measure_implementation = measure_with_faults
    run_checks(json.loads(sys.argv[1]), Path(sys.argv[2]))
