"""Merging of a study's sections and graph into one set of variables, without duplicates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitaikit.algorithms.base import AlgorithmSettings
from jitaikit.causal.graph import Graph
from jitaikit.core.derivations import Derivation, Dosage, Lag
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.terms import INTERCEPT, Node, parse_node, parse_term
from jitaikit.core.model.variables import (
    ACTION,
    NET_REWARD,
    OUTCOME,
    REWARD,
    Cost,
    Phase,
    Variable,
    Variables,
)
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.stats.families import BINARY
from jitaikit.study.questions import OVERALL_QUESTION
from jitaikit.study.sections import TIME_TERMS, AuditSettings, Feature, LoggedFeature, Outcome

_RESERVED_NAMES = {OUTCOME, REWARD, REWARD_DELAY, INTERCEPT, OVERALL_QUESTION, ACTION}
_RESERVED_NAMES |= {"advantage", "probability", "available", "participant", "date"}


class StudySections(NamedTuple):
    """The parts of a study that declare or name variables."""

    slot_count: int
    graph: Graph | None
    columns: Columns
    outcome: Outcome | None
    features: Mapping[str, Feature]
    algorithm: AlgorithmSettings | None
    audit: AuditSettings
    # Terms of `[effects]` that must be read from the log.
    analysed_terms: Sequence[str]


def build_variables(study: StudySections) -> Variables:
    """Build a study's variables.

    A variable of the graph keeps the graph's name. The study's name for it, and `outcome`, are
    aliases.
    """
    return _VariablesBuilder(study).build()


def _check_not_outcome_column(variables: Variables, names: Iterable[str]) -> None:
    outcome = variables[variables.outcome].column_transform if variables.outcome else None
    for name in names:
        transform = variables[name].column_transform
        if (
            outcome
            and transform
            and normalise_column_name(transform.column) == normalise_column_name(outcome.column)
        ):
            raise InputError(f"{name} is read from the outcome's column, so cannot be used there.")


class _VariablesBuilder:
    """A builder that registers the declared variables first, and the referenced ones in `build`."""

    def __init__(self, study: StudySections) -> None:
        self.study, self.graph = study, (graph := study.graph)
        self.action = graph.action if graph else ACTION
        self.by_name = {self.action: Variable(self.action, Phase.ACTION, family=BINARY)}
        self.aliases = {ACTION: self.action}
        self.declarations: dict[str, ColumnTransform | Derivation] = dict(study.features)
        if study.outcome:
            self.declarations[OUTCOME] = study.outcome
        for variable in graph.variables.values() if graph else ():
            if variable.is_observed and variable.name != self.action:
                self._add_variable(variable, self._find_study_name(variable))
        for name, settings in self.declarations.items():
            if name not in {*self.aliases, *self.by_name} and not self._is_lag(name, settings):
                phase = Phase.AFTER if name == OUTCOME else Phase.BEFORE
                self._add_variable(Variable(name, phase), name)
        self.outcome = self._resolve_outcome()
        if self.outcome:
            self.aliases |= {OUTCOME: self.outcome, REWARD: NET_REWARD}
        for name, settings in study.features.items():
            if name not in {*self.aliases, *self.by_name}:
                self._register_name(name, settings.column)
        for node in graph.list_lagged_nodes() if graph else ():
            if node.name in self.by_name:
                self._register_name(node.label)

    def build(self) -> Variables:
        study, audit, declarations = self.study, self.study.audit, self.declarations.values()
        costs = study.outcome.costs if study.outcome else ()
        terms = [*(study.algorithm.get_terms() if study.algorithm else ())]
        terms += [*(audit.baseline or ()), *(audit.advantage or ())]
        state_names = [node.label for term in terms for node in parse_term(term)]
        derivations = [settings for settings in declarations if isinstance(settings, Derivation)]
        dosages = [derivation for derivation in derivations if isinstance(derivation, Dosage)]
        other_messages = [dosage.other_message for dosage in dosages if dosage.other_message]
        state_names += other_messages
        source_names = [name for derivation in derivations for name in derivation.sources]
        for name in (*state_names, *source_names, *(name for cost in costs for name in cost.above)):
            self._register_name(name)
        effect_names = [node.label for term in study.analysed_terms for node in parse_term(term)]
        analysis_names = [
            *audit.get_question_features(),
            *audit.probes,
            *(name for name in effect_names if name not in TIME_TERMS or self._find_variable(name)),
        ]
        for name in analysis_names:
            self._register_name(name, should_normalise=True)
        aliases = {alias: name for alias, name in self.aliases.items() if alias not in self.by_name}
        variables = Variables(
            study.slot_count,
            self.by_name,
            self.action,
            self.outcome,
            tuple(Cost(cost.amount, dict(self._scale_thresholds(cost.above))) for cost in costs),
            aliases,
            study.columns.arms,
        )
        for name in (*state_names, *analysis_names):
            if variables[name].phase > Phase.BEFORE:
                raise InputError(
                    f"{name} is not seen before the decision, so cannot be used there."
                )
        _check_not_outcome_column(variables, set(effect_names) & set(analysis_names))
        for name in other_messages:
            if variables[name].derivation:
                raise InputError(f"other_message must be a column of 0 and 1, and {name} is not.")
        return variables

    def _find_study_name(self, variable: Variable) -> str | None:
        """Find the declaration of a graph variable.

        It is the one named as the variable's `column`, or else the only one that reads that column.
        """
        column = normalise_column_name(variable.column)
        by_name = [name for name in self.declarations if normalise_column_name(name) == column]
        by_column = [
            name
            for name, settings in self.declarations.items()
            if normalise_column_name(settings.column or "") == column
            and not getattr(settings, "equals", None)
        ]
        if column == REWARD and self.study.outcome:
            return OUTCOME
        if by_name or len(by_column) == 1 or OUTCOME in by_column:
            return by_name[0] if by_name else by_column[-1]
        if variable.name in self.declarations:
            raise InputError(
                f"The graph reads {variable.name} from {variable.column!r}, and the study from "
                "elsewhere. Give the column in one of them only."
            )
        return None

    def _add_variable(self, variable: Variable, study_name: str | None) -> None:
        name, is_in_graph = variable.name, bool(variable.column)
        if (
            name != OUTCOME
            and not is_in_graph
            and (name in _RESERVED_NAMES or set(name) & set("*>") or name != name.strip())
        ):
            raise InputError(f"A feature cannot be named {name!r}; declare it under another name.")
        if study_name in self.aliases:
            raise InputError(f"The graph's {name} and {self.aliases[study_name]} are one variable.")
        settings = self.declarations.get(study_name or "") or ColumnTransform(
            column=variable.column or name
        )
        if phase_name := getattr(settings, "seen", None):
            phase = Phase[phase_name.upper()]
            if not is_in_graph:
                variable = variable._replace(phase=phase)
            elif phase != variable.phase and max(phase, variable.phase) > Phase.BEFORE:
                raise InputError(
                    f'The study has {study_name} seen = "{phase_name}", and the graph has it '
                    f"`{variable.phase.name.lower()}`. Declare it in only one of them."
                )
        if isinstance(settings, ColumnTransform):
            variable = variable._replace(column_transform=settings)
        else:
            logged_copy = (
                ColumnTransform(column=settings.column, optional=True) if settings.column else None
            )
            variable = variable._replace(column_transform=logged_copy, derivation=settings)
        self.by_name[name] = variable
        if study_name:
            self.aliases[study_name] = name

    def _resolve_outcome(self) -> str | None:
        """Name the variable that the algorithm learns from; None if the reward is unobserved."""
        study, graph = self.study, self.graph
        study_outcome = self.aliases[OUTCOME] if study.outcome else None
        outcome = study_outcome or (graph.reward if graph else None)
        if study.algorithm:
            outcome = study.algorithm.resolve_outcome(study_outcome, graph)
        if study.outcome and study.outcome.costs and outcome != study_outcome:
            raise InputError(
                f"The costs are those of {study_outcome}, but it learns from {outcome}."
            )
        if graph and outcome == graph.reward and not graph.variables[outcome].is_observed:
            return None
        if outcome not in self.by_name or self.by_name[outcome].phase <= Phase.ACTION:
            raise InputError(f"The outcome must be seen after each action or at night: {outcome}.")
        return outcome

    def _find_variable(self, name: str, should_normalise: bool = False) -> str | None:
        """Find the variable with this name or alias, or that reads this column untransformed.

        With `should_normalise`, names and aliases also match after `normalise_column_name`.
        """
        if name in self.by_name or name in self.aliases:
            return name if name in self.by_name else self.aliases[name]
        key = normalise_column_name(name)
        if key == normalise_column_name(self.study.columns.action):
            return self.action
        for variable in self.by_name.values():
            if (
                (transform := variable.column_transform)
                and not transform.transform_settings
                and isinstance(variable.derivation, Lag | None)
                and normalise_column_name(transform.column) == key
            ):
                return variable.name
        by_key = {normalise_column_name(other): other for other in (*self.aliases, *self.by_name)}
        return self._find_variable(by_key[key]) if should_normalise and key in by_key else None

    def _resolve_lag(self, name: str) -> Node | None:
        """Resolve a name such as `A_lag1` to a lagged node, or to None if no lag is derived.

        The lag of a logged feature that is not in the graph is an ordinary column.
        """
        node = parse_node(name)
        source = self._find_variable(node.name) if node.lag else None
        if source is None or node.slot > self.study.slot_count:
            return None
        is_built_in = source in (self.action, self.aliases.get(OUTCOME), NET_REWARD)
        has_lags = is_built_in or self.by_name[source].derivation or self.by_name[source].column
        return node._replace(name=source) if has_lags else None

    def _is_lag(self, name: str, settings: ColumnTransform | Derivation) -> bool:
        """Test whether a declared feature only names the log column that holds a lag."""
        return (
            isinstance(settings, LoggedFeature)
            and not settings.transform_settings
            and parse_node(name).lag > 0
        )

    def _register_name(
        self, name: str, column: str | None = None, should_normalise: bool = False
    ) -> None:
        """Register a name as an alias of an existing variable, as a lag, or else as a column."""
        if canonical_name := self._find_variable(name, should_normalise):
            self.aliases[name] = canonical_name
        elif node := self._resolve_lag(name):
            source = self.by_name[(self.outcome or "") if node.name == NET_REWARD else node.name]
            steps = (
                source.column_transform.transform_settings
                if source.column_transform and not source.derivation
                else {}
            )
            transform = ColumnTransform(column=column or name, optional=True, **steps)
            is_daily = node.slot or not source.phase.is_per_slot
            phase = Phase.MORNING if is_daily else Phase.BEFORE
            lag = Variable(node.label, phase, column_transform=transform, derivation=Lag(node=node))
            self.aliases[name] = self.by_name.setdefault(node.label, lag).name
        else:
            study_name = name if name in self.declarations else None
            self._add_variable(Variable(name, Phase.BEFORE), study_name)

    def _scale_thresholds(self, thresholds: dict[str, float]) -> Iterable[tuple[str, float]]:
        """Yield each variable's name and its cost threshold after centring and scaling."""
        for name, threshold in thresholds.items():
            variable = self.by_name.get(self._find_variable(name) or "")
            scaling = variable and (variable.derivation or variable.column_transform)
            if not variable or not scaling or scaling.scale < 0 or variable.phase is Phase.NIGHT:
                raise InputError(
                    f"A cost cannot depend on {name}. It takes features that are known at the "
                    "decision's own slot, with a scale above 0."
                )
            yield variable.name, (threshold - scaling.centre) / scaling.scale
