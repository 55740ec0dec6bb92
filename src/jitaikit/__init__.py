"""Design, run and analyse online reinforcement learning in mobile-health trials.

Public names are imported on first use, so that `jitaikit --help` loads neither pandas nor Numba.
"""

from jitaikit.version import __version__ as __version__
lazy from jitaikit.analysis.audit.preconditions import NoVerdict
lazy from jitaikit.analysis.audit.scores import Trajectory
lazy from jitaikit.api.algorithms import algorithm, check_algorithm
lazy from jitaikit.api.analysis.audit import audit, load_audit
lazy from jitaikit.api.analysis.audit_result import AuditResult
lazy from jitaikit.api.analysis.calibrate import RatesResult, calibrate
lazy from jitaikit.api.analysis.demo import demo
lazy from jitaikit.api.analysis.drafts import StudyDraft, init
lazy from jitaikit.api.analysis.effects import EffectsResult, effects
lazy from jitaikit.api.analysis.monitor import MonitorResult, monitor
lazy from jitaikit.api.analysis.replay import ReplayResult, replay
lazy from jitaikit.api.design.compare import CompareResult, compare
lazy from jitaikit.api.design.fit import FitResult, fit_testbed
lazy from jitaikit.api.design.priors import PriorsResult, priors
lazy from jitaikit.api.design.simulate import SimulateResult, simulate
lazy from jitaikit.api.design.size import trial_size
lazy from jitaikit.api.design.size_result import SizeResult
lazy from jitaikit.api.design.states import StateResult, check_state, export_graph, state
lazy from jitaikit.api.design.testbeds import load_testbed, synthetic_testbed
lazy from jitaikit.api.service import ExportResult, export
lazy from jitaikit.causal.mdp import PeriodicMDP
lazy from jitaikit.causal.parser import parse_graph
lazy from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Learner, Situation
lazy from jitaikit.core.schedule import Schedule
lazy from jitaikit.environments.periodic import PeriodicWorld
lazy from jitaikit.errors import InputError
lazy from jitaikit.io.graphs import read_graph
lazy from jitaikit.parallel.execution import Execution
lazy from jitaikit.service.trial import LiveTrial
lazy from jitaikit.trial.single_participant import Person

__all__ = [
    "Algorithm",
    "AuditResult",
    "Batch",
    "CompareResult",
    "Day",
    "Decision",
    "EffectsResult",
    "Execution",
    "ExportResult",
    "FitResult",
    "InputError",
    "Learner",
    "LiveTrial",
    "MonitorResult",
    "NoVerdict",
    "PeriodicMDP",
    "PeriodicWorld",
    "Person",
    "PriorsResult",
    "RatesResult",
    "ReplayResult",
    "Schedule",
    "SimulateResult",
    "Situation",
    "SizeResult",
    "StateResult",
    "StudyDraft",
    "Trajectory",
    "algorithm",
    "audit",
    "calibrate",
    "check_algorithm",
    "check_state",
    "compare",
    "demo",
    "effects",
    "export",
    "export_graph",
    "fit_testbed",
    "init",
    "load_audit",
    "load_testbed",
    "monitor",
    "parse_graph",
    "priors",
    "read_graph",
    "replay",
    "simulate",
    "state",
    "synthetic_testbed",
    "trial_size",
]
