"""Checks and times each CUDA backend on one forward and backward pass, replayed as a CUDA graph.

PYTHONPATH=search_spaces:trainables python -m benchmarks.backends [--profile]

`--profile` also lists the kernels that take the most time under the backend that is expected to be fastest.
"""

import argparse
import time
from functools import partial

import torch

from benchmarks.agreement import check_backend
from benchmarks.train import make_derived_architecture
from benchmarks.workloads import initialize_benchmark_device
from shapenas_spaces import VoxelArchitecture
from shapenas_spaces.backends import list_backends
from shapenas_spaces.multiview.supernet import Supernet

REPLAY_COUNT = 10


def list_cases():
    """Yield the name, the network factory and the input shape of each case."""
    for size, batch_size, channel_parts, channels in ((64, 32, 4, 16), (224, 36, 1, 24)):
        derived = make_derived_architecture(classes=40, views=12, image_size=size, channels=channels)
        shape = batch_size, *derived.input_shape
        config = derived.with_channels(16)
        yield f"supernet, {size} pixels", partial(Supernet, config, channel_parts), shape
        yield f"derived, {size} pixels", derived.build, shape
    yield "voxel root", VoxelArchitecture.make_normalized_root(40, 16, 128, 0).build, (64, 30, 30, 30)


def capture_pass(network, inputs):
    def run_pass():
        network.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            logits = network(inputs).logits
        logits.float().square().mean().backward()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_pass()
    with torch.cuda.graph(graph, stream=stream):
        run_pass()
    return graph


def measure_replay_seconds(graph):
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPLAY_COUNT):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPLAY_COUNT


def print_slowest_kernels(graph):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:14]:
        print(f"  {event.device_time_total / 1e3:6.2f} ms {event.count:4} × {event.key[:100]}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backends")
    parser.add_argument("--profile", action="store_true")
    arguments, device = parser.parse_args(), initialize_benchmark_device()
    if device.type != "cuda":
        parser.error("this benchmark needs a CUDA device")
    backends = list_backends(device)
    for backend in backends:
        errors, tolerance = check_backend(device, backend)
        print(f"{backend}: relative errors {errors}, tolerance {tolerance}", flush=True)
    for case, build_network, shape in list_cases():
        inputs = torch.rand(shape, device=device).round()
        for backend in backends:
            network = build_network(backend).to(device)
            graph = capture_pass(network, inputs)
            print(f"{case}, {backend}: {1e3 * measure_replay_seconds(graph):.2f} ms", flush=True)
            if arguments.profile and backend == backends[0]:
                print_slowest_kernels(graph)


if __name__ == "__main__":
    main()
