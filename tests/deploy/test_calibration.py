"""Temperature scaling of a model's confidences."""

import pytest
import torch

from shapenas_trainables.evaluation.calibration import apply_temperature, fit_temperature


@pytest.mark.parametrize("logit_scale", [0.3, 1, 4])
def test_fit_temperature_recovers_logit_scale(logit_scale):
    logits = 2 * torch.randn(4000, 6)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    probabilities = (logit_scale * logits).softmax(1)
    temperature = fit_temperature(probabilities, labels)
    assert temperature == pytest.approx(logit_scale, rel=0.1)
    assert torch.equal(apply_temperature(probabilities, temperature).argmax(1), logits.argmax(1))


def test_fit_temperature_limits_confidence_with_few_samples():
    probabilities = (8 * torch.eye(8)).softmax(1)
    temperature = fit_temperature(probabilities, torch.arange(8))
    assert apply_temperature(probabilities, temperature).exp().max() == pytest.approx(0.9, abs=0.01)
