"""Warnings that accompany a study's scores wherever they are shown."""

from shapenas.report.statistics import compute_wilson_interval
from shapenas.study.results import Results

_MIN_VALIDATION_COUNT = 30
_MAX_NAMED_TRIALS = 5


def list_warnings(results: Results) -> list[str]:
    """Return one line for each condition that limits the validity of `results`."""
    manifest, lines = results.manifest, []
    if missing := results.missing_trials:
        names = ", ".join(missing[:_MAX_NAMED_TRIALS])
        others = f" and {count} more" if (count := len(missing[_MAX_NAMED_TRIALS:])) else ""
        lines.append(f"Left out, because their files are missing: {names}{others}. `run` trains them again.")
    if unfinished_count := len(set(manifest.trials) - results.trial_results.keys() - set(missing)):
        lines.append(
            f"{unfinished_count} of the {len(manifest.trials)} trials have not ended, "
            "so all of this may change."
        )
    if (chosen := results.chosen) is None:
        return lines
    if leak_count := len(manifest.leaks):
        lines.append(
            f"{leak_count} held-out {'shape is' if leak_count == 1 else 'shapes are'} also in training "
            f'(leaks = "{manifest.settings["leaks"]}"), which raises the scores.'
        )
    if manifest.settings["preset"] == "smoke":
        lines.append(
            "The smoke preset only checks a set-up. For scores to quote or a model to use, run quick."
        )
    class_count, validation_count = len(manifest.classes), manifest.counts["validation"]
    interval = compute_wilson_interval(chosen["test_accuracy"], results.get_test_shape_count(chosen["trial"]))
    if interval.low <= 1 / class_count:
        lines.append(f"The chosen network is not clearly better than guessing among {class_count} classes.")
    if validation_count < _MIN_VALIDATION_COUNT:
        lines.append(f"The choice and the confidences rest on only {validation_count} validation shapes.")
    return lines
