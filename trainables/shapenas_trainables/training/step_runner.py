"""Execution of a sequence of training steps, eagerly or by replaying a CUDA graph."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched, groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shapenas_trainables.data.augmentation import HostArrays
from shapenas_trainables.device import copy_to_device, to_host_tensor
from shapenas_trainables.training.cuda_graphs import CapturedGraph, destroy_retired_graphs, run_and_capture
from shapenas_trainables.training.streams import record_event, synchronize_stream

_MAX_TABLE_ROWS = 64
_MAX_TABLE_BYTES = 128 << 20  # Reached only by data sets that stream from the host.

# Receives everything that varies between steps, and leaves its results in persistent tensors.
# Its control flow may depend on the names of its inputs, but not on their values or on Python state.
StepFunction = Callable[[dict[str, Tensor]], None]


class StepRunner(Protocol):
    """Executes one trainer's steps."""

    @property
    def is_captured(self) -> bool:
        """Whether steps currently replay from a graph."""

    def run_steps(self, step: StepFunction, step_inputs: Iterable[HostArrays]) -> None:
        """Queue one call of `step`, which must be the same in every call, for each of `step_inputs`."""

    def reset(self) -> None:
        """Drop all references to the tensors that earlier steps used."""


class EagerStepRunner:
    """Launches each step's operators from Python, on `device`."""

    is_captured = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def run_steps(self, step: StepFunction, step_inputs: Iterable[HostArrays]) -> None:
        """Call `step` with each of `step_inputs`."""
        for arrays in step_inputs:
            step({name: copy_to_device(array, self._device) for name, array in arrays.items()})

    def reset(self) -> None:
        """Do nothing, since this runner holds no tensors."""


class StepTable:
    """The inputs of consecutive steps on `device`, with a row cursor that also lives there.

    Every row has the names, shapes and types of `first_row`.
    """

    def __init__(self, first_row: HostArrays, device: torch.device) -> None:
        row_bytes = sum(array.nbytes for array in first_row.values())
        self.capacity = min(max(1, _MAX_TABLE_BYTES // row_bytes), _MAX_TABLE_ROWS)
        self.columns = {
            name: torch.empty(self.capacity, *array.shape, dtype=torch.from_numpy(array).dtype, device=device)
            for name, array in first_row.items()
        }
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._device = device
        self._wait_for_upload: Callable[[], None] = lambda: None

    def upload_rows(self, rows: Sequence[HostArrays]) -> None:
        """Queue a copy of `rows`, at most `capacity`, into the table, and rewind the cursor."""
        self._wait_for_upload()  # Keeps the host one table ahead at most, which bounds pinned memory.
        for name, column in self.columns.items():
            values = to_host_tensor(np.stack([row[name] for row in rows]), self._device)
            column[: len(rows)].copy_(values, non_blocking=True)
        self._cursor.zero_()
        self._wait_for_upload = record_event(self._device)

    def pop_row(self) -> dict[str, Tensor]:
        """Return the row at the cursor and advance the cursor, without involving the host."""
        row = {name: column.index_select(0, self._cursor)[0] for name, column in self.columns.items()}
        self._cursor += 1
        return row


class GraphStepRunner:
    """Replays each step from one CUDA graph, which reads its inputs from a `StepTable` on `device`.

    The graph is replaced when the names of the inputs change. `generator` is the steps' random generator.
    """

    def __init__(self, device: torch.device, generator: torch.Generator) -> None:
        self._device, self._generator = device, generator
        self._table: StepTable | None = None
        self._graph: CapturedGraph | None = None

    @property
    def is_captured(self) -> bool:
        """Whether steps currently replay from a graph."""
        return self._graph is not None

    def run_steps(self, step: StepFunction, step_inputs: Iterable[HostArrays]) -> None:
        """Queue the kernels of `step` for each of `step_inputs`."""
        for names, rows in groupby(step_inputs, key=set):
            table = self._table
            if table is None or table.columns.keys() != names:
                table = self._capture_step(step, next(rows))
            for chunk in batched(rows, table.capacity):
                table.upload_rows(chunk)
                for _ in chunk:
                    if self._graph:
                        self._graph.replay()
                    else:
                        step(table.pop_row())

    def reset(self) -> None:
        """Release the graph and the table, after the queued steps end."""
        synchronize_stream(self._device)
        self._graph = self._table = None
        destroy_retired_graphs()

    def _capture_step(self, step: StepFunction, first_row: HostArrays) -> StepTable:
        """Execute the step of `first_row`, and capture it for the following ones."""
        self.reset()
        table = StepTable(first_row, self._device)
        table.upload_rows([first_row])
        self._graph = run_and_capture(lambda: step(table.pop_row()), self._device, self._generator)
        self._table = table
        return table
