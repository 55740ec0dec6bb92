"""Error rates and power of the audit, and the priors and study settings that a design needs."""

import pandas as pd
import tomli_w
from support.small_trials import make_study, simulate_trial

import jitaikit

LOG = simulate_trial(participant_count=6, day_count=12, home_effect=1.0)


def test_calibrate_command_controls_type_1_error_and_power_increases_with_effect(run_cli, tmp_path):
    log_path, study_path = tmp_path / "log.csv", tmp_path / "study.toml"
    LOG.to_csv(log_path)
    study_path.write_text(tomli_w.dumps(make_study()))
    options = ["--questions", "weekend", "--effects", "0.8,3"]
    options += ["--trials", 40, "--resamples", 19, "--jobs", 1]
    status, _ = run_cli(
        "calibrate", log_path, "--study", study_path, "--out", tmp_path / "out", *options
    )
    type_1_error, small_effect_power, large_effect_power = pd.read_csv(tmp_path / "out/rates.csv")[
        "rate"
    ]
    assert status == 0
    assert type_1_error <= 0.125 < small_effect_power < large_effect_power
    assert large_effect_power >= 0.5
    assert "simulated" in (tmp_path / "out/report.html").read_text()


def test_trial_size_power_increases_with_participants_and_days():
    result = jitaikit.trial_size(
        LOG,
        make_study(),
        question="overall",
        effect=0.4,
        participants=[2, 24],
        days=[5, 20],
        trials=20,
        resamples=19,
        jobs=1,
    )
    power = result.rates.set_index(["participants", "days"])["rate"]
    assert (
        power[2, 5] < 0.3 and power[2, 20] < 0.8 <= power[24, 20] and power[24, 5] < power[24, 20]
    )
    assert "The audit, with 20 days each: 24 participants have" in result.summary()
