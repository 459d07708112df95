"""Scores a study's chosen model on randomly rotated test shapes."""

import logging

from shapenas.data.split_config import SplitConfig
from shapenas.deploy.robustness import evaluate_robustness
from shapenas.errors import ShapenasError
from shapenas.study.results import Results
from shapenas.sweep.context import StudyContext

logger = logging.getLogger(__name__)


def evaluate_chosen_trial(context: StudyContext) -> None:
    """Store the rotated scores of the chosen trial of the study in `context`, unless it has them."""
    results = Results.load(context.study_directory)
    if results.chosen is None:
        return
    result = results.trial_results[results.chosen.trial]
    dataset = context.datasets.base
    if result.overrides.keys() & set(SplitConfig._fields):
        key = result.identity.method, result.identity.variant
        variants = {(variant.method, variant.name): variant for variant in context.plan.variants}
        if key not in variants:  # Its split is not among those that this run has prepared.
            return
        dataset = context.datasets.get_dataset(variants[key].config)
    try:
        evaluate_robustness(results, result.name, dataset)
    except ShapenasError as error:  # The study's other results do not depend on this one.
        logger.warning("Cannot score %s on rotated shapes: %s", result.name, error)
