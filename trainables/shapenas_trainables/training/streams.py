"""CUDA streams for concurrent training in the threads of one process."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

_STREAMS_PER_PRIORITY = 32  # torch hands out each priority's streams round-robin.
_PRIORITIES = (0, -1, -2, -3)
_JOB_THREAD_COUNT = 8

_lease_lock = threading.Lock()
_streams: list[torch.cuda.Stream] = []
_leased_streams: set[torch.cuda.Stream] = set()
# The threads persist, because cuDNN caches its execution plans per thread.
_job_executor = ThreadPoolExecutor(_JOB_THREAD_COUNT, "shapenas-stream")


def lease_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream on `device` that no other caller holds until `return_stream`.

    `torch.cuda.Stream()` alone repeats streams, and a capture would then record another thread's work.
    Idle streams are reused first, because the allocator caches memory per stream.
    """
    with _lease_lock:
        stream = next((stream for stream in _streams if stream not in _leased_streams), None)
        if stream is None:
            stream = _create_stream(device)
            _streams.append(stream)
        _leased_streams.add(stream)
        return stream


def return_stream(stream: torch.cuda.Stream) -> None:
    """End the lease of `stream`."""
    with _lease_lock:
        _leased_streams.remove(stream)


def _create_stream(device: torch.device) -> torch.cuda.Stream:
    for priority in _PRIORITIES:
        for _ in range(_STREAMS_PER_PRIORITY):
            if (stream := torch.cuda.Stream(device, priority)) not in _streams:
                return stream
    raise RuntimeError(f"all {len(_streams)} CUDA streams are in use; run fewer trials in one process")


def record_event(device: torch.device) -> Callable[[], None]:
    """Return a function that sleeps until the work queued so far on the current stream of `device` ends."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # Other waits spin, which would take a core for each thread.
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


def synchronize_stream(device: torch.device) -> None:
    """Wait for the current stream of `device`. A device-wide wait would abort another thread's capture."""
    record_event(device)()


@contextmanager
def use_private_stream(device: torch.device) -> Iterator[None]:
    """Run the block on its own stream of `device`, and wait for that stream at the end. No-op on a CPU."""
    if device.type != "cuda":
        yield
        return
    stream = lease_stream(device)
    try:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield
            synchronize_stream(device)
    finally:
        return_stream(stream)


def submit_on_stream[Result](device: torch.device, function: Callable[[], Result]) -> Future[Result]:
    """Run `function` in a background thread, on a private stream of `device`."""

    def run_on_stream() -> Result:
        with use_private_stream(device):
            return function()

    return _job_executor.submit(run_on_stream)
