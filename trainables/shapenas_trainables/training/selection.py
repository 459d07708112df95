"""Selection of the fastest implementation that agrees with the plain reference, once per kind of GPU."""

import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import torch
from filelock import FileLock

import shapenas_spaces
import shapenas_trainables
from shapenas_spaces.backends import REFERENCE_BACKEND, list_backends
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.device import describe_device
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.storage.files import write_text

logger = logging.getLogger(__name__)

REFERENCE = Implementation(backend=REFERENCE_BACKEND)

_CHECK_MODULE = "shapenas_trainables.methods.self_check"
_TIME_BUDGET_SECONDS = 45  # No further candidate starts after this time.
_TIMEOUT_SECONDS = 180  # Ends a process that hangs.

_lock = threading.Lock()


class CheckResult(TypedDict):
    """The outcome of checking one implementation."""

    implementation: dict[str, Any]
    step_seconds: float | None  # None if it failed.
    error: str | None
    is_transient: bool  # The failure was caused by this GPU's state, and says nothing about its kind.


def select_implementation(device: torch.device) -> Implementation:
    """Return the implementation to train with on `device`.

    The first call on a kind of GPU runs the self-check. Its results are cached on disk, for each GPU model,
    set of library versions, shapenas source and determinism mode.
    """
    if device.type != "cuda":
        return Implementation(backend=list_backends(device)[0])
    with _lock:
        return _select_for_gpu(device, torch.are_deterministic_algorithms_enabled())


@cache
def _select_for_gpu(device: torch.device, deterministic: bool) -> Implementation:
    # The likeliest to work comes first, in case the others use up the time budget.
    backends = dict.fromkeys([REFERENCE.backend, *list_backends(device)])
    candidates = [Implementation(backend=backend, step_mode="cuda_graph") for backend in backends]
    candidates += [Implementation(backend=backend) for backend in backends]
    return select_fastest(device, candidates, get_cache_directory() / "self-check", deterministic)


def select_fastest(
    device: torch.device,
    candidates: Sequence[Implementation],
    cache_directory: Path,
    deterministic: bool = True,
    check_module: str = _CHECK_MODULE,
) -> Implementation:
    """Return the fastest of `candidates` that agrees with `REFERENCE`, or else `REFERENCE` itself.

    Args:
        device: Where the candidates run.
        candidates: Checked in this order.
        cache_directory: Holds one JSON file of results for each environment.
        deterministic: Whether CUDA is restricted to deterministic algorithms.
        check_module: Runs the checks in a child process, where a crash cannot affect any trial.
    """
    environment = _describe_environment(device) | {"deterministic": deterministic}
    key = hashlib.sha256(repr((environment, candidates)).encode()).hexdigest()[:16]
    path = cache_directory / f"{key}.json"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # Other processes wait, and then read the results.
        try:
            results: list[CheckResult] = json.loads(path.read_bytes())["results"]
        except (FileNotFoundError, json.JSONDecodeError):
            logger.info("Checking the training implementations on %s", environment["device"])
            results = _run_checks(device, candidates, deterministic, check_module)
            if results and not any(result["is_transient"] for result in results):
                write_text(path, json.dumps({"environment": environment, "results": results}, indent=1))
    step_seconds = {}
    for result in results:
        implementation = Implementation(**result["implementation"])
        if result["step_seconds"] is None:
            logger.warning(
                "Not using backend=%s with step_mode=%s on %s: %s",
                *(implementation.backend, implementation.step_mode, environment["device"], result["error"]),
            )
        else:
            step_seconds[implementation] = result["step_seconds"]
    return min(step_seconds, key=step_seconds.__getitem__, default=REFERENCE)


def _describe_environment(device: torch.device) -> dict[str, Any]:
    source_hash = hashlib.sha256()
    for package in (shapenas_spaces, shapenas_trainables):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            source_hash.update(path.read_bytes())
    return {
        "device": describe_device(device),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
        "triton": [distribution.version for distribution in metadata.distributions(name="triton")][:1],
        "source": source_hash.hexdigest()[:16],
    }


def _run_checks(
    device: torch.device, candidates: Sequence[Implementation], deterministic: bool, check_module: str
) -> list[CheckResult]:
    """Check `candidates` in a child process, and continue in a new one after a crash."""
    deadline = time.time() + _TIME_BUDGET_SECONDS
    results: list[CheckResult] = []
    while len(results) < len(candidates) and time.time() < deadline:
        request = {
            "use_gpu": device.type == "cuda",
            "deterministic": deterministic,
            "candidates": [asdict(candidate) for candidate in candidates[len(results) :]],
            "deadline": deadline,
        }
        if not (new_results := _run_child_process(check_module, request)):
            break
        results += new_results
    if 0 < len(results) < len(candidates):
        logger.info("The self-check had time for %d of %d implementations", len(results), len(candidates))
    return results


def _run_child_process(check_module: str, request: dict[str, Any]) -> list[CheckResult]:
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.json")
        try:
            stderr = subprocess.run(
                [sys.executable, "-P", "-m", check_module, json.dumps(request), results_path],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            ).stderr
        except subprocess.TimeoutExpired:
            stderr = f"no result after {_TIMEOUT_SECONDS} s".encode()
        if not results_path.exists():
            output = stderr.decode(errors="replace")[-1000:]
            logger.warning("The self-check could not run its reference: %s", output)
            return []
        results: list[CheckResult] = json.loads(results_path.read_bytes())
        return results
