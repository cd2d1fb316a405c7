"""The report's section on whether a run with hints is learning to do without them."""

from offleash.reports.charts import Series, line_chart, points
from offleash.reports.page import RunData, Section, chart_section


def hints_section(run: RunData) -> Section | None:
    if not (unaided := points(run.metrics, "hints/solved_without")):
        return None
    solved = [
        Series("without a hint", "trained", unaided),
        Series("only with one", "truncated", points(run.metrics, "hints/solved_with")),
    ]
    lengths = [Series("", "truncated", points(run.metrics, "hints/mean_length"))]
    charts = [
        line_chart("Problems solved in training", solved, shares=True),
        line_chart("Tokens of the shortest hint that worked", lengths),
    ]
    about = (
        "A problem with no correct rollout was tried again from the start of its worked solution. Hints pay off if "
        "problems move from the second line to the first. Evaluations and the training accuracy have no hints."
    )
    return chart_section("hints", "Hints", about, charts)
