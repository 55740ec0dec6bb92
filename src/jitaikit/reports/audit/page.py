"""The audit's HTML report: the verdicts, then the supporting evidence and the methods."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.algorithms.thompson.beta_bernoulli import BetaBernoulli
from jitaikit.analysis.audit.preconditions import MAX_MISMATCH_FRACTION
from jitaikit.reports.audit import logged_text, methods, text
from jitaikit.reports.audit.participant_viewer import MAX_VIEWER_ENTRIES, build_participant_blocks
from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.effects.benefit_section import build_benefit_blocks
from jitaikit.reports.effects.benefit_text import build_benefit_card
from jitaikit.reports.formatting import Card, format_count, format_p_value
from jitaikit.reports.page import (
    Block,
    FigureBlock,
    Page,
    Section,
    SortableTable,
    build_truncated_table,
)
from jitaikit.reports.references import find_cited_references
from jitaikit.reports.replay_text import describe_replay
from jitaikit.reports.style import SvgImage
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL

type _Blocks = list[Block | None]

_P_VALUE_HEADINGS = {
    "fraction": "Fraction",
    "p_value": "p",
    "mc_error": "Simulation error",
    "p_adjusted": "Adjusted p",
}
_P_VALUE_FORMATS: Any = {
    "Fraction": ".2g",
    "p": format_p_value,
    "Simulation error": ".1g",
    "Adjusted p": format_p_value,
}
_COUNTS_CAPTION = (
    "How many participants look personalised, in the trial and in the re-runs: on either side, at "
    "the high end, and at the low end."
)
_CAPTIONS = {
    "verdicts": "The statistic behind each verdict, in the trial and in the re-runs. The further "
    "the trial lies to the right of the re-runs, the harder it is for chance to explain.",
    "scores": "Eligible participants' scores. Those on or beyond a cut-off look personalised. The "
    "line shows how often chance alone gives such scores.",
    "counts": f"{_COUNTS_CAPTION} Here p is not adjusted.",
    "stability": "P-values at other thresholds, from the same re-runs, and adjusted across "
    "questions as the verdicts are. δ (delta) is how "
    "far from 0.5 a score must be to look personalised, and \N{GREEK SMALL LETTER GAMMA} (gamma) "
    "is the share of days that may fail to be good. The forecast departure does not use δ.",
    "good-days": "The share of each participant's days that are good, and the share needed.",
    "fractions": "Each eligible participant against their own re-runs. Chance alone spreads these "
    "fractions about evenly, or towards 1 where scores tie. A pile near 0 points beyond chance.",
    "forecasts": "For each question, the participant with the smallest p-value, who is therefore "
    "not typical. Above 0, a forecast favours treating. The re-runs show what the same algorithm "
    "does for the same person when the effect is absent; the last panel has their scores.",
    "probabilities": "The logged probabilities of treating at available decisions, over each "
    "participant's own days. Other features are not held equal here.",
    "probes": "The forecast in each fixed state. The band holds 95% of re-runs on each day by "
    "itself, so a path can leave it briefly by chance. The p-value is for the mean over days.",
}
_CAPTIONS_WITHOUT_RESAMPLING = {
    "verdicts": "The two parts of each verdict. Chance can explain a point in the grey.",
    "counts": _COUNTS_CAPTION,
    "forecasts": "For each question, the participant with the most extreme score, who is therefore "
    "not typical. Above 0, a forecast favours treating.",
    "probes": "The forecast in each fixed state. The band holds 95% of re-runs on each day.",
}


def build_audit_page(view: AuditView, figures: Mapping[str, Figure | SvgImage]) -> Page:
    """Build the report page from `figures`, which are keyed as in `build_figure_specs`."""
    record = view.record
    cards = text.build_findings(record, view.trial)
    captions = _CAPTIONS if record.is_resampling_test else _CAPTIONS | _CAPTIONS_WITHOUT_RESAMPLING

    def build_figure_blocks(kind: str) -> _Blocks:
        return [
            FigureBlock(figure, captions[kind] if name == kind else "Continued.")
            for name, figure in figures.items()
            if name.startswith(kind)
        ]

    sections: dict[str, _Blocks] = {
        "Verdicts": [
            *_build_verdict_blocks(view, cards),
            *build_figure_blocks("verdicts"),
            *_build_statistic_blocks(view, cards),
        ],
        "How it leaned": build_figure_blocks("probabilities"),
        "The benefit of adapting": [
            build_benefit_card(record.benefit) if record.benefit else None,
            *build_benefit_blocks(record.benefit),
        ],
        "Replay check": _build_replay_blocks(view),
        "What was set aside": [
            *_build_exclusion_blocks(view),
            *_build_eligibility_blocks(view),
            *build_figure_blocks("good-days"),
        ],
    }
    if record.questions:
        suffix = "" if record.is_resampling_test else ", as intended"
        sections |= {
            f"Scores and counts{suffix}": [
                _describe_score_threshold(view),
                *build_figure_blocks("scores"),
                *build_figure_blocks("counts"),
                _build_count_table(view),
            ],
            "Other thresholds": build_figure_blocks("stability"),
            f"Fixed states{suffix}": _build_probe_blocks(view, build_figure_blocks("probes")),
            f"Forecasts{suffix}": [
                _describe_pooling(view),
                *build_figure_blocks("forecasts"),
                *build_figure_blocks("fractions"),
            ],
            f"Participants{suffix}": build_participant_blocks(view),
        }
    paragraphs = methods.describe_methods(record)
    sections["Methods"] = [
        *paragraphs,
        find_cited_references(paragraphs),
        _describe_provenance(view),
    ]
    return Page(
        f"{record.study.name}: did the algorithm personalise?",
        [Section(heading, blocks) for heading, blocks in sections.items() if any(blocks)],
        subtitle=f"{format_count(len(record.participants), 'participant')}, up to "
        f"{format_count(record.day_counts.max(), 'day')} each. {text.describe_test(record)}",
        warnings=text.list_warnings(record),
        scripts=["viewer.js"] if record.questions else [],
        alerts=text.list_alerts(record),
        is_private=not record.study.synthetic,
    )


def _build_test_table(
    frame: pd.DataFrame, headings: Mapping[str, str], caption: str, **formats: str
) -> SortableTable:
    """Build a table of the columns in `headings`, then the p-value columns that have values."""
    p_value_headings = {
        column: heading
        for column, heading in _P_VALUE_HEADINGS.items()
        if frame[column].notna().any()
    }
    headings = {**headings, **p_value_headings}
    table = frame.reindex(columns=list(headings)).rename(columns=headings)
    format_by_heading = {headings[column]: spec for column, spec in formats.items()}
    return SortableTable(table, caption, _P_VALUE_FORMATS | format_by_heading)


def _build_verdict_blocks(view: AuditView, cards: list[Card]) -> _Blocks:
    if not view.record.is_resampling_test:
        return [
            *cards,
            logged_text.VERDICTS_DESCRIPTION if view.record.logged_test_results else None,
        ]
    return [
        "The algorithm forecasts, at each decision, whether treating is better. Each answer sets "
        "those forecasts against re-runs of the trial in which the effect asked about is absent. "
        "A participant “looks personalised” if their forecasts lean one way on nearly every day.",
        *cards,
        None if view.probes is None else text.describe_probes(view.record, view.probes),
        "An algorithm that makes random choices can settle on a pattern that is not there, which "
        "is why it is re-run (resampled). “Beyond chance” means that its forecasts of the "
        "advantage of treating were more extreme in the trial than in nearly all re-runs; it does "
        "not show that participants benefited. “Chance can explain this” means that the trial "
        "cannot tell a real pattern from a lucky one.",
    ]


def _build_statistic_blocks(view: AuditView, cards: list[Card]) -> _Blocks:
    if view.record.no_verdict_reason:
        return []
    verdicts = [card.verdict for card in cards]
    rows = view.trial[view.trial["side"] == "any"].assign(verdict=verdicts)
    headings = {"question": "Question", "verdict": "Verdict", "eligible": "Eligible"}
    if view.record.logged_test_results:
        headings |= {
            "decisions": "Decisions",
            "shift": "Shift",
            "lean": "Lean",
            "observed": "Departure",
        }
        caption = (
            f"A verdict needs p, adjusted across questions, to be at most {SIGNIFICANCE_LEVEL}."
        )
        formats = dict.fromkeys(("shift", "lean", "observed"), ".2f")
        return [
            logged_text.STATISTIC_DESCRIPTION,
            _build_test_table(rows, headings, caption, decisions=",.0f", **formats),
        ]
    if view.record.options.verdict == "count":
        headings["observed"] = "Statistic"
        explanation = methods.describe_statistic(view.record)
    else:
        headings |= {"shift": "Shift", "spread": "Spread", "observed": "Departure"}
        explanation = (
            "The verdict rests on the forecast departure, which measures how far participants' "
            "forecasts lie from their own re-runs, in standard deviations. It is the larger of two "
            "parts: the size of the shift, a lean in one direction that participants share, and "
            "the spread, leans that are large whatever their direction. The count of those who "
            "look personalised is easier to picture, but ignores everybody short of a cut-off, "
            "so the two can disagree."
        )
    caption = (
        "The fraction is the share of re-runs at least as extreme as the trial; p counts the trial "
        "among them. The simulation error is the standard error of p that comes from a limited "
        f"number of re-runs. A verdict is beyond chance if p, adjusted across questions, is at "
        f"most {SIGNIFICANCE_LEVEL}."
    )
    formats = {name: ".2f" for name in ("shift", "spread", "observed") if name in headings}
    return [explanation, _build_test_table(rows, headings, caption, **formats)]


def _build_replay_blocks(view: AuditView) -> _Blocks:
    record, check = view.record, view.record.replay_check
    badge = {"matches": "Passed", "departs": "Failed"}.get(check.status, "Not possible")
    question = "Fed the log, does the declared algorithm give back the logged probabilities?"
    consequence = (
        "The re-runs are of the declared algorithm. Without this check passing, nothing shows that "
        "it is the one that ran, and the verdicts hold only for the algorithm as declared."
    )
    if not record.is_resampling_test:
        consequence = (
            "Re-runs of an algorithm that is not shown to have run cannot stand for the trial, so "
            "no verdict rests on them."
        )
    elif check.status == "departs":
        badge = "Failed in part"
        consequence = (
            f"No more than {MAX_MISMATCH_FRACTION:.0%} of decisions depart, so they count as "
            "fallbacks: every re-run has the logged probability there, and is the algorithm's own "
            "elsewhere."
        )
    return [
        Card(question, badge, describe_replay(check)),
        None if check.status == "matches" else consequence,
    ]


def _build_exclusion_blocks(view: AuditView) -> _Blocks:
    record = view.record
    reason_texts = {"padding": "padding from outside a participant's time in the study"}
    notes = text.list_log_notes(record)
    if record.is_resampling_test and record.replay_check.departures:
        notes.append(
            f"Undeclared departures, treated as fallbacks: {record.replay_check.departures:,}."
        )
    notes += [
        f"{format_count(row_count, 'row')} of the log dropped: {reason_texts.get(reason, reason)}."
        for reason, row_count in record.excluded_row_counts.items()
        if row_count
    ]
    explanation = "Every re-run keeps these gaps and incidents as they were."
    if record.logged_test_results:
        explanation = (
            "The test uses the decisions with an outcome, at which either action was possible."
        )
    return [notes, explanation] if notes else []


def _build_eligibility_blocks(view: AuditView) -> _Blocks:
    record = view.record
    if not record.questions:
        return []
    ineligible = view.participants[~view.participants["eligible"]]
    min_percent = text.format_min_good_day_percent(record.study.audit.gamma)
    rule = (
        f"To count towards a question, a participant needs at least {min_percent} of their days to "
        "be good. The others are left out of both the trial and its re-runs. "
    )
    ineligible_counts = ineligible.groupby("question", sort=False).size()
    notes = [
        f"{question}: {count:,} of {len(record.participants):,} left out for too few good days."
        for question, count in ineligible_counts.items()
    ] or ["Every participant counts towards every question."]
    rows = ineligible[["participant", "question", "days", "good_days"]]
    rows = rows.rename(columns=lambda name: name.replace("_", " ").capitalize())
    table = build_truncated_table(rows, MAX_VIEWER_ENTRIES // 4, "participants.csv")
    return [
        rule + " ".join(methods.describe_good_days(record)),
        notes,
        table if len(ineligible) else None,
    ]


def _describe_score_threshold(view: AuditView) -> str:
    delta = view.record.study.audit.delta
    return (
        " ".join(methods.describe_scores(view.record))
        + f" A participant looks personalised (is “interesting”) with a score at least {delta:g} "
        "from 0.5."
    )


def _build_count_table(view: AuditView) -> SortableTable:
    rows = view.trial[view.trial["side"] != "any"]
    delta = view.record.study.audit.delta
    rows = rows.assign(side=[text.format_side(side, delta) for side in rows["side"]])
    headings = {
        "question": "Question",
        "side": "Side",
        "eligible": "Eligible",
        "observed": "In the trial",
        "null_mean": "By chance",
    }
    caption = "Participants who look personalised."
    if view.record.is_resampling_test:
        caption += " Each side is adjusted across questions."
    return _build_test_table(rows, headings, caption, observed=",.0f", null_mean=",.1f")


def _describe_pooling(view: AuditView) -> str | None:
    algorithm = view.record.study.algorithm
    is_pooled = isinstance(algorithm, Thompson | BetaBernoulli) and algorithm.pooled
    if view.probes is None and (view.record.options.custom_algorithm or not is_pooled):
        return None
    return (
        "This algorithm learns one model from everybody. A participant's forecasts are that shared "
        "model's in their own states, so participants are not separate pieces of evidence. "
        "That is why whole trials were re-run."
    )


def _build_probe_blocks(view: AuditView, figure_blocks: _Blocks) -> _Blocks:
    if view.probes is None or view.record.probes is None:
        return []
    headings = {"observed": "Mean forecast", "null_mean": "By chance"}
    caption = "Adjusted across states." if view.record.is_resampling_test else ""
    table = _build_test_table(view.probes, headings, caption, observed=".2f", null_mean=".2f")
    states = pd.DataFrame(view.record.probes.states, columns=list(view.record.study.audit.probes))
    return [
        "What did the shared model learn? Its forecast in each probe state is followed over the "
        "trial, against re-runs in which treating has no advantage in that state. "
        + text.describe_probes(view.record, view.probes),
        *figure_blocks,
        replace(table, frame=pd.concat([states, table.frame], axis=1)),
    ]


def _describe_provenance(view: AuditView) -> str:
    return (
        f"The log's hash is {view.record.log_hash}. Beside this page, run.json holds every "
        "setting and prior, the CSV files every number, and draws.npz what the figures show."
    )
