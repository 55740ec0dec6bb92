import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from support.randomised_trials import STUDY, simulate_mrt
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.effects.benefit import estimate_adaptation_benefit
from jitaikit.core.trial_log import TrialLog
from jitaikit.study.study import read_study


def simulate_adaptive_trial(rng, participant_count, is_pooled, effect_sd):
    """Return the log of a difference-in-means sampler, and the true benefit components.

    The components are the total, the between-participant part and the within-participant part.
    """
    effect, shape = rng.normal(0, effect_sd, participant_count), (30, 3, participant_count)
    probability, action, outcome = np.empty((3, *shape))
    score = np.zeros(participant_count)
    for day in range(30):
        z_score = (score.sum() / np.sqrt(participant_count) if is_pooled else score) / np.sqrt(
            0.7 * day + 1
        )
        probability[day] = ndtr(z_score).clip(0.1, 0.9)
        action[day] = rng.random((3, participant_count)) < probability[day]
        outcome[day] = action[day] * effect + rng.normal(size=(3, participant_count))
        score += ((action[day] - probability[day]) * outcome[day]).sum(axis=0)
    mask, ids = np.ones(shape, bool), tuple(map(str, range(participant_count)))
    log = TrialLog(
        ids, np.full(participant_count, 30), mask, mask, action, probability, {"outcome": outcome}
    )
    total = ((probability - probability.mean()) * effect).mean()
    return log, [total, total, 0]


@pytest.mark.parametrize(("is_pooled", "effect_sd"), [(False, 0), (False, 0.5), (True, 0)])
def test_benefit_is_unbiased_under_adaptive_sampling(is_pooled, effect_sd):
    rng, study, z_scores = np.random.default_rng(0), read_study(STUDY), []
    for _ in range(150):
        log, expected = simulate_adaptive_trial(rng, 40, is_pooled, effect_sd)
        benefit = estimate_adaptation_benefit(log, study)
        z_scores.append(
            (np.array(benefit.estimates) - expected) / np.fmax(benefit.standard_errors, 1e-12)
        )
    # The plug-in estimator's bias, in standard errors, is over 3 for the between-participant
    # component, and -1 for a pooled learner's total.
    assert np.abs(np.mean(z_scores, axis=0)).max() < (0.8 if is_pooled else 0.4)
    assert (np.abs(z_scores) < 1.96).mean(axis=0).min() > 0.9


def test_benefit_components_match_analytic_values():
    def compute_probability_offset(rows):
        return 0.2 * (2 * rows["home"] - 1) + 0.1 * (2 * (rows["participant"] % 2) - 1)

    log = simulate_mrt(
        100,
        40,
        probability=lambda rows: 0.5 + compute_probability_offset(rows),
        effect=lambda rows: 5 * compute_probability_offset(rows),
    )
    benefit = jitaikit.effects(log, STUDY).benefit
    assert (abs(benefit["estimate"] - [0.25, 0.05, 0.2]) < 3 * benefit["se"]).all()
    assert benefit["se"].max() < 0.01
    assert benefit["estimate"][0] == pytest.approx(benefit["estimate"][1:].sum())


@pytest.mark.parametrize("moderator", ["slot", "home"])
def test_undeclared_moderator_does_not_bias_between_participant_component(moderator):
    z_scores = []
    for seed in range(10):
        log = simulate_mrt(
            100,
            seed=seed,
            probability=lambda rows: 0.2 + 0.22 * rows[moderator],
            effect=lambda rows: 2.0 * rows[moderator],
        )
        rows = log[log["available"] == 1]
        mean_probability = rows.groupby("participant")["probability"].transform("mean")
        expected = ((mean_probability - mean_probability.mean()) * rows["tau"]).mean()
        component = jitaikit.effects(log, STUDY).benefit.iloc[1]
        z_scores.append((component["estimate"] - expected) / component["se"])
    assert abs(np.mean(z_scores)) < 0.8


def test_total_benefit_interval_covers_true_value_with_weekly_pattern():
    log = simulate_mrt(
        100,
        42,
        probability=lambda rows: np.where(rows["day"] % 7 < 2, 0.8, 0.3),
        effect=lambda rows: 2.0 * (rows["day"] % 7 < 2),
    )
    total = jitaikit.effects(log, STUDY).benefit.iloc[0]
    assert total["low"] < 2 * 0.5 * (2 / 7) * (5 / 7) < total["high"]


def test_audit_reports_and_saves_same_benefit_as_effects(tmp_path):
    log = simulate_trial(participant_count=8, home_effect=3, effect=-1.5)
    effects = jitaikit.effects(log, make_study(), moderators=["home"])
    audit = jitaikit.audit(log, make_study(), resamples=19, questions=["overall"], jobs=1)
    audit.save(tmp_path / "audit")
    assert "Did adapting help? It helped." in audit.summary()
    assert "Did adapting help?" in (tmp_path / "audit/report.html").read_text()
    for table in (
        pd.read_csv(tmp_path / "audit/benefit.csv"),
        jitaikit.load_audit(tmp_path / "audit").benefit,
    ):
        pd.testing.assert_frame_equal(table, effects.benefit)
