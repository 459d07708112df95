"""Latency measurement on the driver, so that all trials are timed on one machine and no GPU waits for it."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor

from shapenas.deploy.latency import measure_shape_latency
from shapenas.errors import format_error_cause
from shapenas_spaces import load_architecture

logger = logging.getLogger(__name__)


class LatencyMeter:
    """Measures architectures in a background thread while their trials train."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="latency")
        self._measurements: dict[tuple[str, int], Future[dict[str, float]]] = {}

    def submit(self, architecture_json: str, samples_per_shape: int) -> Future[dict[str, float]]:
        """Start timing `architecture_json` on `samples_per_shape` samples, unless that has been done.

        The future's result has `latency_seconds`, or is empty if the network cannot be exported.
        """
        key = architecture_json, samples_per_shape
        if key not in self._measurements:
            self._measurements[key] = self._executor.submit(_measure_latency_metrics, *key)
        return self._measurements[key]

    def close(self) -> None:
        """Cancel the measurements that have not started."""
        self._executor.shutdown(cancel_futures=True)


def _measure_latency_metrics(architecture_json: str, samples_per_shape: int) -> dict[str, float]:
    try:
        return {
            "latency_seconds": measure_shape_latency(load_architecture(architecture_json), samples_per_shape)
        }
    except Exception as error:  # A user's operation may train but not export.
        logger.warning("Cannot measure a network's latency: %s", format_error_cause(error))
        return {}
