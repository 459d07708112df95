import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from shapenas import SettingsError
from shapenas.config.ranges import get_sampled_value, make_distribution, parse_ranges

DEFAULTS = {"count": 2, "rate": 0.1}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("count", {"low": 8, "high": 32, "step": 4}, IntDistribution(8, 32, step=4)),
        ("count", {"low": 1, "high": 64, "log": True}, IntDistribution(1, 64, log=True)),
        ("rate", {"low": 1, "high": 3}, FloatDistribution(1, 3)),
        ("rate", {"low": 0.1, "high": 0.5, "step": 0.2}, FloatDistribution(0.1, 0.5, step=0.2)),
        ("rate", [0.1, 0.2], CategoricalDistribution([0.1, 0.2])),
    ],
)
def test_range_converts_to_distribution_of_setting_type(name, values, expected):
    assert make_distribution(parse_ranges({name: values}, DEFAULTS)[name]) == expected


def test_list_choices_survive_optuna_storage():
    choices = [[1, 0, 0], "learned", [1, 1, 0]]
    assert [get_sampled_value(choices, sample) for sample in make_distribution(choices).choices] == choices


@pytest.mark.parametrize(
    "values",
    [
        {"low": True, "high": 3},
        {"low": "1", "high": 3},
        {"low": 1, "high": float("inf")},
        {"low": 1, "high": 3, "log": 1},
        {"low": 1, "high": 3, "step": 0},
        {"low": 1, "high": 3, "step": 1, "log": True},
        {"low": 1, "high": 3, "stride": 1},
    ],
)
def test_invalid_interval_error_names_setting_and_value(values):
    with pytest.raises(SettingsError, match=r"ranges\.count: ") as error:
        parse_ranges({"count": values}, DEFAULTS)
    assert str(values) in str(error.value)
