import numpy as np
import pandas as pd
import pytest

import jitaikit
from jitaikit.stats.families import BINARY, COUNT, NORMAL, Family, infer_family

RNG = np.random.default_rng(0)
SAMPLES = {
    BINARY: RNG.binomial(1, 0.3, 40_000),
    COUNT: RNG.negative_binomial(0.5, 0.1, 40_000),
    Family(1, 5): 1 + RNG.binomial(4, 0.6, 40_000),
}
parametrize_family = pytest.mark.parametrize(
    "family", SAMPLES, ids=lambda family: family.graph_attribute
)


@parametrize_family
def test_infer_family_recovers_sample_family(family):
    values = np.append(SAMPLES[family], np.nan)
    assert infer_family(values) == family
    assert infer_family(values + 0.5) == NORMAL


@parametrize_family
@pytest.mark.parametrize("mean_shift", [-0.2, 0.0, 0.25])
def test_shift_mean_preserves_support_and_reaches_target_mean(family, mean_shift):
    values, uniforms = SAMPLES[family].astype(float), np.random.default_rng(1).random(40_000)
    shifted = family.shift_mean(values, values.mean(), values.mean() + mean_shift, uniforms)
    assert family.contains(shifted)
    assert shifted.mean() == pytest.approx(values.mean() + mean_shift, abs=0.01)
    assert ((shifted - values) * mean_shift >= 0).all()
    assert mean_shift or (shifted == values).all()


@pytest.mark.parametrize(
    ("family", "mean", "variance"),
    [(BINARY, 0.3, 0.21), (COUNT, 2.5, 2.5), (Family(1, 5), 4, 0.75)],
)
def test_draw_matches_distribution_moments(family, mean, variance):
    draws = family.draw(np.array(float(mean)), (np.arange(20_000) + 0.5) / 20_000)
    assert (draws.mean(), draws.var()) == pytest.approx((mean, variance), rel=0.002)


@pytest.mark.parametrize("attribute", ["binary", "count", 'bounded="1..7"'])
def test_graph_testbed_simulates_declared_family_and_effect(attribute, tmp_path):
    graph_path = tmp_path / "g.graph"
    graph_path.write_text(
        f"slots = 1; A [action]; Y [night, reward, {attribute}]; "
        "A -> Y [beta=0.1]; Y_lag1 -> Y [beta=0.5]"
    )
    result = jitaikit.compare(
        testbed=graph_path, algorithms=["always"], days=100, repeats=10, jobs=1
    )
    # A treatment adds 0.1 / (1 - 0.5), and more where the autoregressive coefficient is larger.
    assert result.gains["gain"].item() == pytest.approx(20, rel=0.2)
    log = jitaikit.simulate(testbed=graph_path, algorithm="random", days=20).log
    family = jitaikit.read_graph(graph_path).variables["Y"].family
    assert family.contains(log["Y"].to_numpy())


def test_fit_testbed_preserves_count_support_sd_and_effect(tmp_path):
    rng, row_count = np.random.default_rng(0), 20 * 300
    action = rng.integers(2, size=row_count)
    counts = rng.negative_binomial(0.5, 0.5 / (0.5 + 40 + 10 * action))
    row_indices = np.arange(row_count)
    log = pd.DataFrame({"participant": row_indices // 300, "day": row_indices % 300 + 1, "slot": 1})
    log = log.assign(available=1, probability=0.5, action=action, Y=counts)
    result = jitaikit.fit_testbed(
        log, {"graph": "slots = 1; A [action]; Y [after, reward]; A -> Y"}
    )
    result.save(tmp_path)
    simulated_counts = jitaikit.simulate(testbed=tmp_path, algorithm="random", days=300).log["Y"]
    assert COUNT.contains(simulated_counts.to_numpy())
    assert simulated_counts.std() == pytest.approx(counts.std(), rel=0.1)
    # A count of 0 is unchanged unless its mean increases, as it does in about half of the draws.
    assert 0.5 < (simulated_counts == 0).mean() / (counts == 0).mean() < 1
    gain = jitaikit.compare(
        testbed=tmp_path, algorithms=["always"], days=100, repeats=10, jobs=1
    ).gains["gain"]
    assert gain.item() / 100 == pytest.approx(result.fit.total_effect.estimate, rel=0.05)
