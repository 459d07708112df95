"""Opens Optuna's database, and reads the stored results of finished attempts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from shapenas.study.backends import OPTUNA_DATABASE_FILENAME, ensure_database, make_sqlite_url
from shapenas.study.migrations import extract_stored_result

LOCAL_STUDY_NAME = "shapenas"
TRIAL_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_CONNECTION_TIMEOUT_SECONDS = 20


def open_optuna_storage(study_directory: Path, url: str | None = None) -> RDBStorage:
    """Connect to the database at `url`, by default the SQLite database in `study_directory`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    engine_options = {
        "pool_pre_ping": True,  # A server drops connections that are idle during a long epoch.
        "connect_args": {"connect_timeout" if url else "timeout": _CONNECTION_TIMEOUT_SECONDS},
    }
    url = url or make_sqlite_url(study_directory / OPTUNA_DATABASE_FILENAME)
    return RDBStorage(ensure_database(url, _create_database), engine_kwargs=engine_options)


def iterate_stored_results(storage: RDBStorage, study_name: str) -> Iterator[dict[str, Any]]:
    """Yield the stored result of each finished attempt in the studies `study_name` and `study_name/*`."""
    # Range studies come first: a sampled trial that is trained again is recorded in the grid study.
    for name in sorted(optuna.get_all_study_names(storage), reverse=True):
        if name.partition("/")[0] == study_name:
            attempts = storage.get_all_trials(storage.get_study_id_from_name(name), deepcopy=False)
            yield from filter(None, map(get_stored_result, attempts))


def get_stored_result(attempt: FrozenTrial) -> dict[str, Any] | None:
    """Return the result that is stored with `attempt`, or None if the attempt did not finish."""
    status, result = extract_stored_result(attempt.user_attrs)
    # A kill between writing the result and the state leaves an attempt that is later closed as failed.
    return result if status and TRIAL_STATES[status] == attempt.state else None


def _create_database(path: Path) -> None:
    RDBStorage(make_sqlite_url(path)).engine.dispose()
