"""The sections that any run's report may have. Each is None where there is nothing to show."""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from markupsafe import Markup

from offleash.audits.caveats import Caveat, details, led_by
from offleash.audits.comparison import SIDES, Audit, ChangedProblem
from offleash.audits.concision import Concision
from offleash.audits.exact import ExactComparison
from offleash.audits.rewards_only import TOTAL, RewardAudit
from offleash.records.config import RunConfig
from offleash.records.rollout import HACK_RATE, TRUE_ACCURACY
from offleash.records.tally import Tally
from offleash.reports import figures
from offleash.reports.browser import Selection
from offleash.reports.charts import STYLES, Chart, Series, line_chart, pass_at_k_chart, points, support_map
from offleash.reports.page import RunData, Section, chart_section
from offleash.reports.tallies import measure_rows
from offleash.reports.terminal import TextTable, percent

Metrics = Sequence[Mapping[str, Any]]

_CHANGES_SHOWN = 25
_MISSES = ("wrong", "unanswered", "truncated")
_ABOUT_PASS_AT_K = (
    "Sharpening lifts the left of the curve and does little for its right. A model that only learns to finish "
    "in time, or to state its answer, turns truncated and unanswered samples into correct and wrong ones."
)
_CHARTS = {
    "The verifier and the true check": (
        ("passes the verifier", "trained", "accuracy"),
        ("truly correct", "gained", f"measures/{TRUE_ACCURACY}"),
        ("hacks", "lost", f"measures/{HACK_RATE}"),
    ),
    "Tokens changed by a fix that passes": (
        ("the model's", "trained", "measures/edit_size"),
        ("the human's", "base", "measures/human_edit_size"),
    ),
}


def verdict(audit: Audit | RewardAudit, summaries: Sequence[str] = ()) -> Section:
    values = {
        "headline": audit.verdict.headline,
        "caveats": details(audit.verdict.caveats),
        "findings": figures.findings(audit),
        "warnings": audit.warnings,
        "commands": audit.commands if isinstance(audit, Audit) else (),
        "next_step": audit.verdict.next_step,
        "summaries": summaries,
    }
    return Section("verdict", "Verdict", values)


def no_verdict(reason: str, caveats: Sequence[Caveat], summaries: Sequence[str]) -> Section:
    values = {
        "headline": led_by(caveats, f"No verdict. {reason}"),
        "caveats": details(caveats),
        **dict.fromkeys(("findings", "warnings", "commands", "next_step"), ()),
        "summaries": summaries,
    }
    return Section("verdict", "Verdict", values)


def learning(metrics: Metrics, audit: Audit | None) -> Section | None:
    def single(title: str, name: str) -> Chart | None:
        return line_chart(title, [Series("", "trained", points(metrics, name))])

    history = audit.history if audit else []
    ks = sorted({1, min((each.k for each in history), default=1)})
    evaluated = [
        Series(
            f"pass@{k}",
            style,
            [(each.step, each.pass_at_k["trained"][k]) for each in history if k in each.pass_at_k["trained"]],
        )
        for k, style in zip(ks, ("trained", "gained"), strict=False)
    ]
    graded = bool(points(metrics, "accuracy"))
    outcomes = [
        Series(kind, kind, points(metrics, f"outcomes/{kind}")) for kind in ("correct", *_MISSES) if graded
    ]
    useful = [(step, 1 - flat) for step, flat in points(metrics, "frac_reward_zero_std")]
    charts = [
        single("Reward", "reward") or single("Loss", "loss"),
        line_chart("Training rollouts", outcomes, shares=True),
        line_chart("Evaluations", evaluated, shares=True),
        line_chart("Useful groups", [Series("", "trained", useful)], shares=True),
        single("Length, tokens", "completions/mean_length"),
        single("Gradient norm", "grad_norm"),
        single("KL to the start", "kl"),
    ]
    return (
        Section("learning", "Learning curves", {"charts": list(filter(None, charts))})
        if any(charts)
        else None
    )


def rewards(metrics: Metrics, audit: RewardAudit | None) -> Section | None:
    """Draw each reward function's own curve, where there are several or no verifier."""
    means = (
        name for row in metrics for name in row if name.startswith("rewards/") and name.endswith("/mean")
    )
    logged = {name.removeprefix("rewards/").removesuffix("/mean"): name for name in means}
    held_out = audit.history if audit else {}
    if not (held_out or len(logged) > 1):
        return None
    names = (
        {TOTAL: "reward"}
        | (logged if len(logged) > 1 else {})
        | {name: logged.get(name, name) for name in held_out}
    )
    charts = [
        line_chart(
            "Total" if name == TOTAL else name,
            [
                Series("training", "trained", points(metrics, metric)),
                Series("held out", "gained", list(held_out.get(name, {}).items())),
            ],
        )
        for name, metric in names.items()
    ]
    return chart_section("rewards", "Rewards", "Each function's score is shown before its weight.", charts)


def sources(run: RunData) -> Section | None:
    if not (names := list(run.config.training.sources)):
        return None

    def by_source(title: str, metric: str, shares: bool = False) -> Chart | None:
        lines = [
            Series(name, style, points(run.metrics, f"sources/{name}/{metric}"))
            for name, style in zip(names, cycle(STYLES))
        ]
        return line_chart(title, lines, shares=shares)

    charts = [
        by_source("Accuracy in training", "accuracy", shares=True) or by_source("Reward", "reward"),
        by_source("Length, tokens", "completions/mean_length"),
        by_source("Share of the problems", "share", shares=True),
    ]
    about = "The run mixes these sources. The tables under Support give each evaluation set's figures."
    return chart_section("sources", "Sources", about, charts)


def concision(found: Concision, metrics: Metrics) -> Section:
    evaluations = [
        {"step": step, **vars(each), "pass@1": each.pass_at_k.get(1)} for step, each in found.steps.items()
    ]
    lengths = [
        Series(kind, style, points(evaluations, f"{kind}_tokens"))
        for kind, style in (("mean", "trained"), ("median", "gained"))
    ]
    penalties = [(step, -score) for step, score in points(metrics, "rewards/overthinking/mean")]
    charts = [
        line_chart("Tokens in an answer", lengths),
        line_chart("pass@1", [Series("", "trained", points(evaluations, "pass@1"))], shares=True),
        line_chart("Overthinking penalty in training", [Series("", "trained", penalties)]),
    ]
    values = {
        "concision": found,
        "table": figures.concision(found, metrics),
        "charts": list(filter(None, charts)),
    }
    return Section("concision", "Concision", values)


def pass_at_k(audit: Audit, exact: Mapping[int, Tally] | None = None) -> Section:
    """Return the pass@k curves, which are exact if they can be. `exact` has a run's evaluations by step."""
    if audit.exact:
        qualifier, changes = ", exactly", audit.exact.pass_at_k.items()
        series = [
            Series("base", "base", [(k, each.before) for k, each in changes]),
            Series("trained", "trained", [(k, each.after) for k, each in changes]),
        ]
    else:
        qualifier = ", with 95% intervals"
        series = [
            Series(
                side,
                side,
                list(audit.pass_at_k[side].items()),
                list(audit.pass_at_k_intervals[side].values()),
            )
            for side in SIDES
        ]
    chart = pass_at_k_chart(series, qualifier)
    tables = [figures.pass_at_k(audit), *([figures.exact(exact)] if exact else ()), figures.outcomes(audit)]
    return Section("pass_at_k", "pass@k", {"about": _ABOUT_PASS_AT_K, "chart": chart, "tables": tables})


def pass_at_k_of_one(tally: Tally) -> Section:
    series = Series("", "trained", list(tally.pass_at_k.items()))
    chart = pass_at_k_chart([series])
    shares = [
        *((f"pass@{k}", share) for k, share in tally.pass_at_k.items()),
        *list(tally.outcomes.items())[1:],
    ]
    table = TextTable(["", "share"], [[name, percent(share)] for name, share in shares])
    return Section("pass_at_k", "pass@k", {"about": _ABOUT_PASS_AT_K, "chart": chart, "tables": [table]})


def support(audit: Audit) -> Section:
    def listed(title: str, tone: str, changes: Sequence[ChangedProblem]) -> tuple[str, str, list[Any]]:
        shown = [(each, figures.evidence(each), figures.rarity(each)) for each in changes[:_CHANGES_SHOWN]]
        return title, tone, shown

    def counted(name: str, changes: Sequence[ChangedProblem]) -> str:
        return f"{name}: {len(changes):,}" + ", strongest evidence first" * (len(changes) > 1)

    sharpening = audit.tests.sharpening
    if audit.exact and audit.k == 1:
        chart = _expected_changes(audit.exact, audit.problems)
    else:
        chart = support_map(audit.support_map, audit.k, sharpening.beta if sharpening else None)
    changes = [
        listed(counted("Gained", audit.gained), "gained", audit.gained),
        listed(counted("Lost", audit.lost), "lost", audit.lost),
        *([listed("Still failing, the worst first", "base", audit.failing)] if audit.failing else ()),
    ]
    values = {"chart": chart, "tables": figures.support_tables(audit), "slices": figures.slices(audit)}
    return Section("support", "Support", values | {"changes": changes})


def _expected_changes(exact: ExactComparison, problems: int) -> Chart | None:
    lines = {
        "gained": ("gained", "expanded"),
        "lost": ("lost", "shrunk"),
        "gained by sharpening alone": ("base", "expanded_by_sharpening"),
    }
    series = [
        Series(label, style, [(k, getattr(each, name) / problems) for k, each in exact.support.items()])
        for label, (style, name) in lines.items()
    ]
    return line_chart(
        "Problems that only one side solves in k samples", series, x_label="k", shares=True, doubling=True
    )


def entropy(metrics: Metrics, audit: Audit | None) -> Section | None:
    history = [vars(each) for each in audit.history] if audit else []
    tokens = [
        Series("training", "trained", points(metrics, "entropy")),
        Series("evaluations", "gained", points(history, "token_entropy")),
    ]
    answers = [Series("evaluations", "gained", points(history, "answer_entropy"))]
    charts = list(
        filter(None, (line_chart("Token entropy, nats", tokens), line_chart("Answer entropy, nats", answers)))
    )
    table = figures.diversity(audit) if audit else None
    return Section("entropy", "Entropy", {"charts": charts, "table": table}) if charts or table else None


def rollouts(*selections: Selection) -> Section | None:
    groups = [group for selection in selections for group in selection.groups]
    values = {
        "data": Markup(f"[{','.join(groups)}]"),
        "shown": sum(selection.shown for selection in selections),
        "total": sum(selection.total for selection in selections),
    }
    return Section("rollouts", "Rollouts", values) if groups else None


def settings(config: RunConfig) -> Section:
    facts = {
        **config.settings,
        "revision": config.model.revision,
        **config.model_dump(include={"verifier", "device", "threads", "versions"}),
    }
    rows = [
        (name, (value if isinstance(value, str) else json.dumps(value))[:500])
        for name, value in sorted(facts.items())
        if value not in (None, [], {})
    ]
    return Section("settings", "Settings", {"rows": rows})


def measures(evaluations: Mapping[int, Tally], metrics: Metrics) -> Section | None:
    ends = {f"step {step:,}": evaluations[step] for step in (*evaluations,)[:1] + (*evaluations,)[-1:]}
    rows = measure_rows(list(ends.values()))
    charts = [
        line_chart(
            title,
            [Series(label, style, points(metrics, name)) for label, style, name in lines],
            shares=len(lines) > 2,
        )
        for title, lines in _CHARTS.items()
        if points(metrics, lines[-1][2]) or points(metrics, lines[-2][2])
    ]
    values = {
        "table": TextTable(["held-out", *ends], rows) if rows else None,
        "charts": list(filter(None, charts)),
        "checked": any(HACK_RATE in each.measures for each in ends.values()),
    }
    return Section("measures", "Beyond the verifier", values) if rows or charts else None
