from shapenas.sweep.trial_queue import MAX_WORKER_FAILURES, TrialQueue
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.trial.spec import TrialSpec


def make_spec(method, channels):
    return TrialSpec(method=METHODS[method], settings=None, seed=0, channels=channels, data=None)


def test_shared_search_blocks_only_its_own_trials():
    narrow, wide, beam = make_spec("supernet", 8), make_spec("supernet", 16), make_spec("beam", 8)
    queue = TrialQueue([narrow, wide, beam], max_retries=0)
    assert [queue.pop_ready_trial() for _ in range(3)] == [wide, beam, None]

    queue.mark_search_finished(wide)
    assert queue.pop_ready_trial() == narrow and not queue.is_finished
    for spec in (narrow, wide, beam):
        queue.mark_stopped(spec)
    assert queue.is_finished


def test_trials_without_search_never_wait():
    specs = [make_spec("darts", 16), make_spec("darts", 8)]
    queue = TrialQueue(specs, max_retries=0)
    assert [queue.pop_ready_trial() for _ in specs] == specs


def test_retries_after_errors_are_bounded():
    queue, attempt_count = TrialQueue([make_spec("beam", 8)], max_retries=2), 0
    while spec := queue.pop_ready_trial():
        attempt_count += 1
        queue.mark_stopped(spec)
        queue.retry_after_error(spec)
    assert attempt_count == 3 and queue.is_finished


def test_worker_failures_are_forgiven_while_trial_checkpoints():
    queue, attempt_count = TrialQueue([make_spec("beam", 8)], max_retries=0), 0
    while spec := queue.pop_ready_trial():
        attempt_count += 1
        if attempt_count <= 10:
            queue.mark_checkpointed(spec)
        queue.mark_stopped(spec)
        queue.retry_after_worker_failure(spec)
    assert attempt_count == 9 + MAX_WORKER_FAILURES
