"""Error rates and power of the audit, and the priors and study settings that a design needs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.small_trials import make_study

import jitaikit


def simulate_randomised_trial(participant_count, warmth_offset=0.0):
    rng = np.random.default_rng(0)
    log = pd.MultiIndex.from_product(
        [range(participant_count), range(1, 41), (1, 2, 3)], names=["id", "day", "slot"]
    ).to_frame(index=False)
    home, action, warmth = (
        rng.integers(2, size=len(log)),
        rng.integers(2, size=len(log)),
        rng.normal(size=len(log)),
    )
    intercept, effect = rng.normal([50, 4], [10, 3], (participant_count, 2))[log["id"]].T
    steps = intercept + 2 * warmth + action * (effect - 5 * home) + rng.normal(0, 6, len(log))
    return log.assign(
        available=1,
        probability=0.5,
        action=action,
        home=home,
        warmth=warmth + warmth_offset,
        steps=steps,
    )


def make_study_without_algorithm():
    audit_settings = {
        "questions": ["home"],
        "baseline": ["intercept", "warmth"],
        "advantage": ["intercept", "home"],
    }
    return {**make_study(audit=audit_settings), "algorithm": None, "features": {}}


def test_priors_recover_population_parameters_and_save_replayable_study(tmp_path):
    log = simulate_randomised_trial(200)
    priors = jitaikit.priors(log, make_study_without_algorithm())
    assert_allclose(priors.table["mean"], [50, 2, 4, -5], atol=3 * priors.table["se"].max())
    assert_allclose(priors.table["sd"][::2], [10, 3], rtol=0.15)
    assert priors.table["sd"][1::2].max() < 0.8
    assert priors.noise_variance == pytest.approx(36, rel=0.03)
    priors.save(tmp_path / "next.toml")
    decisions = jitaikit.replay(
        log.query("id == 0").assign(home=0), tmp_path / "next.toml"
    ).decisions
    assert decisions["advantage"][0] == pytest.approx(
        priors.table["mean"][2] / priors.table["sd"][2], rel=1e-3
    )


def test_priors_are_invariant_to_feature_offset():
    original, shifted = (
        jitaikit.priors(simulate_randomised_trial(12, offset), make_study_without_algorithm()).table
        for offset in (0, 273)
    )
    assert_allclose(original[["mean", "sd"]][1:], shifted[["mean", "sd"]][1:], rtol=1e-4)


def test_priors_reject_collinear_term():
    with pytest.raises(jitaikit.InputError, match="advantage term 'home'"):
        jitaikit.priors(simulate_randomised_trial(5).assign(home=1), make_study_without_algorithm())
