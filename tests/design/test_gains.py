import numpy as np

from jitaikit.design.gains import build_gain_tables
from jitaikit.design.rollouts import RolloutTotals


def test_pooled_interval_covers_zero_with_shared_repeat_noise():
    rng, participant_count, repeat_count, coverage_flags = np.random.default_rng(0), 40, 12, []

    def make_totals(reward):
        ones = np.ones(participant_count)
        return RolloutTotals(
            reward=reward,
            daily_reward=reward[:1],
            treatment_counts=ones,
            available_counts=ones,
            fallback_counts=0 * ones,
        )

    for _ in range(100):
        # The second term is shared by all participants in a repeat, as under pooling.
        gain = rng.normal(0, 1, (participant_count, 1)) + rng.normal(0, 1, repeat_count)
        gain += rng.normal(0, 1, gain.shape)
        tables = build_gain_tables(
            {"a": make_totals(gain)}, make_totals(0 * gain), range(participant_count), {"a"}
        )
        coverage_flags.append(
            tables["gains"].eval("low_participants < 0 < high_participants").item()
        )
    assert 0.9 <= np.mean(coverage_flags) < 1
