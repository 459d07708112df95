"""Concurrent training of a beam's nodes on one GPU."""

from concurrent.futures import wait
from functools import partial
from typing import Any

from shapenas_trainables.device import is_out_of_memory
from shapenas_trainables.methods.base import JobFunction, Jobs, SearchContext, run_first_job_locally
from shapenas_trainables.training.streams import submit_on_stream

_MAX_CONCURRENT_JOBS = 4


def run_jobs_on_streams(function: JobFunction, context: SearchContext, jobs: Jobs) -> dict[Any, Any]:
    """A `JobExecutor` that calls `function` with `context` for the first few `jobs`, each on its own stream.

    A background job that runs out of memory is omitted from the result, so the search submits it again.
    """
    for loader in (context.train, context.validation):
        loader.upload_data()  # Before the threads share it.
    futures = {
        key: submit_on_stream(context.device, partial(function, context, *jobs[key]))
        for key in list(jobs)[1:_MAX_CONCURRENT_JOBS]
    }
    try:
        results = run_first_job_locally(function, context, jobs)
    finally:
        wait(futures.values())
    for key, future in futures.items():
        if not ((error := future.exception()) and is_out_of_memory(error)):
            results[key] = future.result()
    return results
