"""Times shapenas and a baseline, in separate processes so that each has its own peak memory."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

_job = None  # Set in each worker process.


def run_comparison(case, setup, baseline_name, baseline_setup, repeats=3):
    """Return the benchmark row `case`, with the median of `repeats` runs after one warm-up run.

    `setup` and `baseline_setup` are picklable callables that return the job to time. A job may return
    the seconds of its stages by name, and "peak_megabytes" if it works in other processes. The two jobs
    alternate, so that changes in the machine's load affect both.
    """
    print(f"Timing {case}", file=sys.stderr)
    context = multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        executors = {
            prefix: stack.enter_context(ProcessPoolExecutor(1, context, _initialize_job, (job_setup,)))
            for prefix, job_setup in (("", setup), ("baseline_", baseline_setup))
        }
        rounds = [
            [executor.submit(_time_job).result() for executor in executors.values()]
            for _ in range(1 + repeats)
        ]
        row = {"case": case, "baseline": baseline_name}
        for (prefix, executor), (warm_up, *runs) in zip(
            executors.items(), zip(*rounds, strict=True), strict=True
        ):
            row |= {prefix + name: statistics.median(run[name] for run in runs) for name in warm_up}
            row[f"{prefix}warm_up_seconds"] = warm_up["seconds"]
            row.setdefault(f"{prefix}peak_megabytes", executor.submit(measure_peak_megabytes).result())
    return row


def format_row(row):
    """Return `row` as text: the total time, then each stage, then the other measurements."""

    def format_times(name):
        seconds, baseline_seconds = row[name], row[f"baseline_{name}"]
        return f"{seconds:.3g} s against {baseline_seconds:.3g} s, {baseline_seconds / seconds:.2f}×"

    stages = [name for name in row if name.endswith("_seconds") and f"baseline_{name}" in row]
    lines = [f"{row['case']}, beside {row['baseline']}: {format_times('seconds')}"]
    lines += [f"  {name.removesuffix('_seconds').replace('_', '-')}: {format_times(name)}" for name in stages]
    lines += [
        f"  {name.replace('_', ' ')}: {row[name]:.4g} against {row[f'baseline_{name}']:.4g}"
        for name in row
        if f"baseline_{name}" in row and not name.endswith("seconds")
    ]
    return "\n".join(lines)


def measure_peak_megabytes():
    """Return this process's peak GPU memory if it has used a GPU, and otherwise its peak RSS."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e6
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def _initialize_job(job_setup):
    global _job
    _job = job_setup()


def _time_job():
    start = time.perf_counter()
    stages = _job() or {}
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return {"seconds": seconds} | {
        name if name == "peak_megabytes" else f"{name}_seconds": value for name, value in stages.items()
    }
