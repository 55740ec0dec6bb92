import pytest
from support.small_trials import make_study

import jitaikit
from jitaikit.study.study import read_study


@pytest.mark.parametrize("preset", ["heartsteps", "oralytics", "oralytics-pilot"])
def test_preset_command_output_round_trips(preset, run_cli, tmp_path):
    (tmp_path / "study.toml").write_text(run_cli("preset", preset)[1])
    assert read_study(tmp_path / "study.toml") == read_study(preset)


@pytest.mark.parametrize(
    ("sections", "pattern"),
    [
        ({"algorithm": {"noise_variance": 1}}, "noise_variance or noise_sd"),
        ({"algorithm": {"action_centering": True}}, "action_centering: .*no such setting"),
        (
            {"algorithm": {"advantage": {"a * b": {"sd": 1}, "b*a": {"sd": 1}}}},
            "advantage: .*twice",
        ),
        ({"algorithm": {"advantage": {"home": {"sd": 0}}}}, r"advantage\.home\.sd"),
        ({"algorithm": {"threshold": {"discount": 0.9, "dosage": "home"}}}, "'home'.*dosage"),
        ({"algorithm": {"baseline": {"outcome": {"sd": 1}}}}, "outcome is not seen before"),
        ({"features": {"home": {"column": "home", "seen": "after"}}}, "home is not seen before"),
        ({"features": {"home": {"kind": "mean"}}}, r"features\.home.*running-mean"),
        ({"audit": {"questions": ["home < 3"]}}, "audit: 'home < 3'"),
        ({"updates": {"weekday": "Sun"}}, r"updates\.weekday.*Sunday.*'Sun'"),
    ],
)
def test_algorithm_rejects_invalid_study_setting(sections, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.algorithm(make_study(**sections))


def test_read_study_coerces_scalar_to_sequence():
    scalar_study, list_study = (
        read_study(make_study(audit={"questions": questions}, columns={"missing": missing}))
        for questions, missing in (("home", -999), (["home"], [-999]))
    )
    assert scalar_study == list_study and scalar_study.audit.questions == ("home",)
