import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import jitaikit

PLAN = {"days": 42, "slots": 5, "probability": 0.4, "availability": 0.7}


def assert_matches_reference(case, **plan):
    sizes, powers = case["power_at"].values()
    result = jitaikit.trial_size(
        **plan, power=case["target_power"], level=case["level"], participants=sizes
    )
    assert result.participants == case["sample_size"]
    assert list(result.powers.set_index("participants")["power"][sizes]) == pytest.approx(powers)


def test_sample_sizes_match_r_packages(shared_directory):
    golden = json.loads((shared_directory / "golden/effects/sample_size.json").read_text())

    def convert_curve(curve):
        # Constant, linear and quadratic shapes take 1, 2 and 3 parameters.
        names = ("mean", "initial", "turning_day")
        return {name: curve[name] for name in names[: 1 + "clq".index(curve["shape"][0])]}

    for case in golden["continuous"]:
        plan = {name: case[name] for name in ("days", "slots", "probability")}
        plan |= {name: convert_curve(case[name]) for name in ("effect", "availability")}
        assert_matches_reference(case, controls=case["q"], **plan)
    for case in golden["binary"]:
        decision_times = np.arange(1, case["decisions"] + 1)
        ratio, rate = (
            np.exp(np.polyval(case[name][::-1], decision_times)) for name in ("beta", "alpha")
        )
        plan = {"days": len(decision_times), "slots": 1, "probability": case["probability"]}
        availability = np.linspace(*case["availability_first_last"], len(decision_times))
        assert_matches_reference(
            case, ratio=ratio, base_rate=rate, availability=availability, **plan
        )


@pytest.mark.parametrize("spread", [0, 0.1])
def test_constant_effect_power_matches_closed_form(spread, run_cli):
    flags = [argument for name, value in PLAN.items() for argument in (f"--{name}", value)]
    status, output = run_cli("size", *flags, "--effect", 0.1, "--spread", spread, "--json")
    sample_size, power = (json.loads(output)[name] for name in ("participants", "power"))

    def compute_expected_power(sample_size):
        noncentrality = sample_size * 0.01 / (1 / (210 * 0.7 * 0.24) + spread**2)
        return stats.ncf.sf(
            stats.f.isf(0.05, 1, sample_size - 2), 1, sample_size - 2, noncentrality
        )

    assert status == 0
    assert (
        compute_expected_power(sample_size - 1)
        < 0.8
        <= power
        == pytest.approx(compute_expected_power(sample_size))
    )


def test_curve_formats_give_equal_power(tmp_path):
    values = 0.2 * np.arange(42) / 41
    curves = "mean=0.1, initial=0", {"mean": 0.1, "initial": 0}, values, values.repeat(5)
    results = [jitaikit.trial_size(**PLAN, effect=curve) for curve in curves]
    assert [result.power for result in results] == pytest.approx(4 * [results[0].power])
    results[0].save(tmp_path / "out")
    assert "Liao P" in (tmp_path / "out/report.html").read_text()


def test_varying_probability_reports_equal_weights_sample_size():
    probabilities = np.resize([0.1, 0.5], 42)
    result = jitaikit.trial_size(**{**PLAN, "probability": probabilities}, effect=0.1)
    # The WCLS variance is proportional to the mean of 1 / (p * (1 - p)).
    equivalent_probability = 0.5 - np.sqrt(
        0.25 - 1 / np.mean(1 / (probabilities * (1 - probabilities)))
    )
    expected_size = jitaikit.trial_size(
        **{**PLAN, "probability": equivalent_probability}, effect=0.1
    ).participants
    assert (
        expected_size > result.participants
        and f"needs {expected_size} participants" in result.summary()
    )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({}, "`effect`.*`base_rate`.*`ratio`"),
        ({"effect": 0.1, "base_rate": 0.3}, "`effect`.*`base_rate`.*`ratio`"),
        ({"effect": 0}, "`effect` of 0"),
        ({"effect": 1e-9}, "millions"),
        ({"effect": "0,1"}, "effect has 2 values"),
        ({"effect": "mean=0.1,turning_day=9"}, "effect: .*`initial`.*`turning_day`"),
        ({"effect": "mean=0.1,initial=0,turning_day=14.83"}, r"effect.*mean 0\.1.*turning day"),
        ({"effect": 0.1, "availability": 70}, "availability.* 70"),
        ({"effect": 0.1, "availability": "mean=0.7,initial=0.1"}, r"availability.* 1\.0"),
        ({"effect": 0.1, "probability": 1}, r"probability.* 1\.$"),
        ({"base_rate": 0.9, "ratio": 1.2}, r"rate when treated.* 1\.08"),
        ({"effect": 0.1, "trials": 5}, "trials: .*no such setting"),
        ({"effect": 0.1, "algorithm": "graph"}, "`algorithm`.*--testbed"),
    ],
)
def test_formula_rejects_invalid_options(options, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.trial_size(**{**PLAN, **options})


def test_formula_does_not_import_numba_or_matplotlib():
    script = (
        "import sys, jitaikit; "
        "jitaikit.trial_size(days=42, slots=5, effect=0.1, probability=0.4, availability=0.7); "
        "print(sorted({'numba', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
