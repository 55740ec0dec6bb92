import pytest
from support.synthetic_audits import make_audit_result

from jitaikit.reports.audit.text import build_findings
from jitaikit.reports.formatting import format_p_value

PARTICIPANTS = list("abcdefgh")


@pytest.mark.parametrize(
    ("question", "mean_forecasts", "expected_text"),
    [
        ("overall", 5, "it favoured treating more"),
        ("overall", -5, "it favoured not treating more"),
        ("home", 5, "towards treating when home is 1"),
        ("warmth > 0.5 * home", -5, "away from treating when warmth is above 0.5 and home is 1"),
        ("home", [5, -5] * 4, "strayed further"),
        ("home", 0, "does not rule out an effect"),
    ],
)
def test_finding_describes_direction(question, mean_forecasts, expected_text):
    audit = make_audit_result(PARTICIPANTS, [question])
    audit.record.questions[question].observed.mean_forecast[:] = mean_forecasts
    (finding,) = build_findings(audit.record, audit.trial)
    assert expected_text in finding.detail
    assert finding.verdict == ("beyond chance" if mean_forecasts else "chance can explain this")


@pytest.mark.parametrize(
    ("resamples", "expected_verdict"), [(38, "no verdict"), (39, "beyond chance")]
)
def test_verdict_requires_minimum_resample_count(resamples, expected_verdict):
    audit = make_audit_result(PARTICIPANTS, resamples=resamples)
    audit.record.questions["overall"].observed.mean_forecast[:] = 9
    finding = build_findings(audit.record, audit.trial)[0]
    assert finding.verdict == expected_verdict
    assert ("use more resamples" in finding.detail) == (resamples == 39)


def test_format_p_value_does_not_round_across_significance_level():
    assert [format_p_value(p_value) for p_value in (0.05, 0.0499, 0.0503, 0.0500004, 0.237)] == [
        "0.05",
        "0.05",
        "0.0503",
        "0.0500004",
        "0.24",
    ]
