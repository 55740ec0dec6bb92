"""The public names agree with their docstrings, `docs/python.md` and their settings models."""

import inspect
import re
from pathlib import Path

import pytest

import jitaikit
from jitaikit.analysis.audit.options import AuditOptions, parse_audit_options
from jitaikit.design.experiment import Experiment
from jitaikit.design.size_formula import PlannedTrial
from jitaikit.design.size_setup import SizeSimulationSettings

REFERENCE = (Path(__file__).parents[2] / "docs/python.md").read_text()
# Each name that begins a table row, with its documented signature and the rest of the row.
ENTRIES = {
    name: (signature, description)
    for first_cell, description in re.findall(r"^\| (`.*?`) \|(.*)", REFERENCE, re.MULTILINE)
    for name, signature in re.findall(r"`(\w+)(.*?)`", first_cell)
}
# The page documents the first three once for all results. The others are internal.
UNLISTED_MEMBERS = {"summary", "save", "is_private", "write", "is_directory", "inputs"}
INTERNAL_MEMBERS = {
    "EffectsResult": {"analysis", "warnings", "log", "base_study", "study"},
    "FitResult": {"log_summary", "fit", "origin", "record", "seed"},
    "MonitorResult": {"input_hash", "study"},
    "PriorsResult": {"provenance"},
    "RatesResult": {"options", "record"},
    "ReplayResult": {"causes", "log_summary", "study"},
    "SimulateResult": {"is_audited_on_testbed"},
    "SizeResult": {"method", "record", "title"},
    "StateResult": {"paths_by_slot"},
}
AUDIT_OPTIONS = {*AuditOptions.model_fields, *inspect.signature(parse_audit_options).parameters}
AUDIT_OPTIONS -= {"options", "custom_algorithm", "custom_score"}
EXPERIMENT_OPTIONS = Experiment.model_fields.keys() - {"directory"}
SIZE_OPTIONS = {*PlannedTrial.model_fields, *SizeSimulationSettings.model_fields}
# Their keywords are an algorithm's settings or a study's columns, which no signature can list.
OPEN_KEYWORD_FUNCTIONS = {"algorithm", "Person.observe", "Person.record", "Person.end_day"}


def format_signature(function):
    """Omit annotations and `self`, and write a default that is a function as `...`."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if inspect.isfunction(parameter.default) else parameter.default,
        )
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def get_public_members(owner):
    names = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    return {name for name in names if not name.startswith("_")}


def list_public_functions():
    for name, (_, description) in ENTRIES.items():
        public = getattr(jitaikit, name)
        if inspect.isfunction(public):
            yield pytest.param(name, public, id=name)
            continue
        for member in re.findall(r"`\.(\w+)", description):
            if inspect.isfunction(method := getattr(public, member, None)):
                yield pytest.param(f"{name}.{member}", method, id=f"{name}.{member}")


def test_reference_lists_exactly_public_names():
    assert ENTRIES.keys() == set(jitaikit.__all__)


@pytest.mark.parametrize("name", ENTRIES)
def test_reference_matches_signatures_and_members(name):
    public, (signature, description) = getattr(jitaikit, name), ENTRIES[name]
    assert public.__doc__
    if signature.endswith(", ...)"):
        assert format_signature(public).startswith(signature.removesuffix("...)"))
    elif signature or inspect.isfunction(public):
        assert signature == format_signature(public)
    owner = public if inspect.isclass(public) else inspect.signature(public).return_annotation
    documented = dict(re.findall(r"`\.(\w+)(.*?)`", description))
    assert documented.keys() <= get_public_members(owner)
    for member, expected in documented.items():
        value = getattr(owner, member, None)
        assert expected == (format_signature(value) if inspect.isfunction(value) else ""), member
    if name.endswith(("Result", "Draft")) or name in ("LiveTrial", "Person"):
        internal = UNLISTED_MEMBERS | INTERNAL_MEMBERS.get(name, set())
        assert get_public_members(owner) - internal <= documented.keys()


@pytest.mark.parametrize(
    ("prefix", "options"),
    [
        ("[The audit's options]", AUDIT_OPTIONS),
        ("`compare` and `simulate` also", {*EXPERIMENT_OPTIONS, "jobs", "cluster", "execution"}),
        ("By formula", SIZE_OPTIONS),
    ],
    ids=["audit", "compare", "trial_size"],
)
def test_reference_lists_options_omitted_from_its_signatures(prefix, options):
    (paragraph,) = (text for text in REFERENCE.split("\n\n") if text.startswith(prefix))
    ignored = {"algorithm", "algorithms", "study", "testbed", *ENTRIES}
    assert set(re.findall(r"`([a-z_]+)`", paragraph)) - ignored == options - ignored


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("audit", AUDIT_OPTIONS),
        ("calibrate", AUDIT_OPTIONS),
        ("demo", AUDIT_OPTIONS),
        ("compare", EXPERIMENT_OPTIONS),
        ("simulate", EXPERIMENT_OPTIONS - {"algorithms", "tuning"}),
        ("trial_size", SIZE_OPTIONS | AUDIT_OPTIONS - {"questions"}),
    ],
)
def test_signature_has_every_setting(name, options):
    assert options <= inspect.signature(getattr(jitaikit, name)).parameters.keys()


@pytest.mark.parametrize(("name", "function"), list(list_public_functions()))
def test_parameters_are_explicit_typed_and_documented(name, function):
    docstring = inspect.getdoc(function)
    entries = " ".join(re.findall(r"^\*{0,2}\w[\w, ]*(?= :|$)", docstring, re.MULTILINE))
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            assert parameter.annotation is not parameter.empty, parameter.name
            assert parameter.name in re.findall(r"\w+", entries)
            assert parameter.kind is not parameter.VAR_KEYWORD or name in OPEN_KEYWORD_FUNCTIONS
