"""A CPU model of a CUDA graph, for testing captured steps without a GPU.

As in a real capture, recording changes no tensor, Python scalars are frozen, a replay runs no Python code of
the step, and reading a tensor on the host is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_HOST_TRANSFER_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class RecordedGraph(TorchDispatchMode):
    """Records the operators that run inside its context."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.replay_count = 0
        self._initial_storages = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "profiler" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        assert not _HOST_TRANSFER_TAGS & set(func.tags), f"{func} reads a tensor on the host"
        assert func is not torch.ops.aten.lift_fresh.default or not args[0].ndim, "host data in a step"
        if func.is_view:  # Launches no kernel.
            return func(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            storage = tensor.untyped_storage()
            if id(storage) not in self._initial_storages:
                self._initial_storages[id(storage)] = storage, storage.clone()
        result = func(*args, **kwargs)
        # Aliases keep the memory alive, and are unaffected by later changes of a tensor's metadata.
        self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def restore_tensors(self):
        """Undo the effects of the recorded operators."""
        for storage, initial_storage in self._initial_storages.values():
            storage.copy_(initial_storage)

    @torch.no_grad()
    def replay(self):
        """Run the recorded operators again, on the same memory."""
        self.replay_count += 1
        for func, args, kwargs, recorded in self.calls:
            for target, value in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(target) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


def run_and_record(function, _device, generator):
    """Replaces `cuda_graphs.run_and_capture`."""
    function()
    generator_state = generator.get_state()
    with RecordedGraph() as graph:
        function()
    graph.restore_tensors()
    generator.set_state(generator_state)
    return graph
