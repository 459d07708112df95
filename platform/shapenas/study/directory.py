"""The files of a study directory, and the check that a directory can receive a study."""

from pathlib import Path

from shapenas.config.plan import Plan
from shapenas.errors import StudyError
from shapenas.study.backends import MLFLOW_DATABASE_FILENAME, OPTUNA_DATABASE_FILENAME
from shapenas.study.manifest import MANIFEST_FILENAME, Manifest, get_comparable_settings
from shapenas.study.records import RUN_IDS_FILENAME, TRIALS_FILENAME
from shapenas.study.status import PROGRESS_FILENAME

RESULTS_FILENAME = "results.csv"
CANDIDATES_FILENAME = "candidates.csv"
REPORT_FILENAME = "report.html"
ROBUSTNESS_FILENAME = "robustness.json"  # In the directory of a trial.
REPORT_DIRECTORY_NAME = "report"
REPORT_PATHS = RESULTS_FILENAME, CANDIDATES_FILENAME, REPORT_FILENAME, REPORT_DIRECTORY_NAME
_RECORD_FILENAMES = (
    MLFLOW_DATABASE_FILENAME,
    OPTUNA_DATABASE_FILENAME,
    TRIALS_FILENAME,
    RUN_IDS_FILENAME,
    PROGRESS_FILENAME,
)


def load_compatible_manifest(study_directory: Path, plan: Plan) -> Manifest | None:
    """Return the manifest of the study in `study_directory` that `plan` extends, or None for a new study.

    Raises:
        StudyError: If the stored study has other settings, or a new study would overwrite a file.
    """
    if (study_directory / MANIFEST_FILENAME).exists():
        manifest = Manifest.load(study_directory)
        manifest.check_settings(get_comparable_settings(plan))
        return manifest
    for name in (*REPORT_PATHS, *_RECORD_FILENAMES, "trials", "searches", "samples"):
        if (study_directory / name).exists():
            raise StudyError(
                f"{study_directory} holds no study, and a study would overwrite its {name}; "
                "choose another --out"
            )
    return None
