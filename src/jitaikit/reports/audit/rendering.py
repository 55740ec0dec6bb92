"""Parallel rendering of an audit's figures to SVG."""

from dataclasses import replace

import numpy as np

from jitaikit.parallel.execution import Execution, TaskResult, run_tasks
from jitaikit.reports.audit.figures import FigureSpec, build_figure_specs
from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.style import SvgImage, render_svg

# With more forecasts, serialising the view for a worker takes as long as rendering a figure.
_MAX_PARALLEL_FORECASTS = 400_000


def render_audit_figures(view: AuditView, execution: Execution) -> dict[str, SvgImage]:
    """Render every figure of an audit to SVG, keyed as in `build_figure_specs`."""
    specs = build_figure_specs(view)
    if view.record.forecast.size > _MAX_PARALLEL_FORECASTS:
        execution = Execution(jobs=1)
    # The last figures are the slowest, so they are submitted first.
    tasks = [(view, spec) for spec in reversed(specs.values())]
    results = reversed(run_tasks(_render_figure_task, tasks, execution, "Drawing"))
    return {
        name: SvgImage(result["svg"].tobytes(), tuple(result["inches"]))
        for name, result in zip(specs, results, strict=True)
    }


def _render_figure_task(task: tuple[AuditView, FigureSpec]) -> TaskResult:
    view, spec = task
    # Copy the view: its cached properties must not be filled while it is pickled for a worker.
    svg, inches = render_svg(spec.build_figure(replace(view)))
    return {"svg": np.frombuffer(svg, np.uint8), "inches": np.array(inches)}
