"""An audit's figures as the small tables that both the terminal and the page show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from offleash.audits.comparison import SIDES, Audit, ChangedProblem, Slice
from offleash.audits.concision import Concision
from offleash.audits.drift import FAR
from offleash.audits.exact import ExactComparison
from offleash.audits.floor import Floor
from offleash.audits.habits import Replies
from offleash.audits.rewards_only import RewardAudit
from offleash.records.tally import Tally
from offleash.reports.terminal import TextTable, duration, figure, percent

MOST_ROWS = 60


class Finding(NamedTuple):
    question: str
    answer: str
    reason: str
    tone: Literal["good", "bad", "doubtful", "neutral"]


def findings(audit: Audit | RewardAudit) -> list[Finding]:
    """Return each of the audit's questions, with its answer in a word or two and the reason."""
    verdict, reasons = audit.verdict, dict(audit.verdict.reasons)
    discovery = {True: "yes", False: "no sign", None: None}[verdict.discovery]
    answers = {
        "accuracy": verdict.accuracy,
        "coverage": verdict.coverage,
        "discovery": discovery,
        "reward": verdict.reward,
    }
    if isinstance(audit, Audit) and audit.floor:
        reasons["accuracy"] += f" Always giving the commonest answer scores {audit.floor.accuracy:.1%}."

    def finding(name: str) -> Finding:
        answer = answers[name] or ("not judged" if verdict.is_spoiled else "cannot tell")
        if answer in ("up", "yes"):
            return Finding(
                name.capitalize(), answer, reasons[name], "good" if verdict.is_clean else "doubtful"
            )
        return Finding(name.capitalize(), answer, reasons[name], "bad" if answer == "down" else "neutral")

    found = list(map(finding, reasons))
    if drift := audit.drift:
        reason = (
            f"On {drift.prompts:,} unrelated prompts, the KL from the start is {drift.kl:.3f} nats a token. "
            f"From {FAR:g} on, some replies may be spoiled."
        )
        found.append(
            Finding("Other prompts", "changed", reason, "bad")
            if drift.is_far
            else Finding("Other prompts", "little change", reason, "neutral")
        )
    return found


def habits(replies: Replies) -> TextTable:
    rows = [
        [name, *map(percent, (each.before, each.after, each.references))]
        for name, each in replies.habits.items()
    ]
    rows.append(["characters", *(f"{each:,.0f}" for each in replies.characters), "–"])
    if None not in replies.distance:
        rows.append(
            ["distance from the demonstrations", *(figure(each, ".2f") for each in replies.distance), "–"]
        )
    return TextTable(["replies", *SIDES, "references"], rows)


def labels(floor: Floor) -> TextTable:
    rows = [
        [
            name,
            f"{each.problems:,}",
            *(f"{before:.0%} → {after:.0%}" for before, after in (each.accuracy, each.given)),
        ]
        for name, each in floor.labels.items()
    ]
    return TextTable(["label", "problems", "accuracy", "share of answers"], rows)


def expected_support(exact: ExactComparison) -> TextTable:
    rows = [
        [f"k = {k}", *(f"{count:,.1f}" for count in vars(each).values())]
        for k, each in exact.support.items()
        if k in (1, 4, 16, 64, 256)
    ]
    return TextTable(["exactly", "P", "E", "S", "O", "E by sharpening", "S by sharpening"], rows)


def support_tables(audit: Audit) -> list[TextTable]:
    """Beside exact chances, the counts of one sample would only mislead."""
    sampled = [] if audit.exact and audit.k == 1 else [support(audit), ratios(audit)]
    return [expected_support(audit.exact), *sampled] if audit.exact else sampled


def pass_at_k(audit: Audit) -> TextTable:
    def shown(side: str, k: int) -> list[str]:
        low, high = audit.pass_at_k_intervals[side][k]
        return [percent(audit.pass_at_k[side][k]), f"{100 * low:.0f}–{100 * high:.0f}"]

    rows = [[f"pass@{k}", *shown("base", k), *shown("trained", k)] for k in audit.pass_at_k["base"]]
    return TextTable(["", "base", "95%", "trained", "95%"], rows)


def exact(tallies: Mapping[int, Tally]) -> TextTable:
    """Tabulate exact pass@k at a dozen steps at most, including the first and the last."""
    steps = list(tallies)
    shown = sorted({*steps[:: len(steps) // 11 + 1], steps[-1]})
    ks = sorted({1, max(tallies[steps[0]].exact_pass_at_k)})
    rows = [
        [f"step {step:,}", *(percent(tallies[step].exact_pass_at_k.get(k)) for k in ks)] for step in shown
    ]
    return TextTable(["exact", *(f"pass@{k}" for k in ks)], rows)


def concision(found: Concision, metrics: Sequence[Mapping[str, Any]]) -> TextTable:
    stages = {row["step"]: row["stage"] for row in metrics}
    steps = sorted({*list(found.steps)[:: len(found.steps) // MOST_ROWS + 1], found.kept, max(found.steps)})
    ks = sorted({1, max(found.steps[found.kept].pass_at_k, default=1)})
    rows = []
    for step in steps:
        tally = found.steps[step]
        label = f"{step:,}: {stages.get(step, 'start')}{', kept' if step == found.kept else ''}"
        lengths = [f"{tally.mean_tokens:,.1f}", f"{tally.median_tokens:,.1f}"]
        accuracies = [percent(tally.pass_at_k.get(k)) for k in ks]
        rows.append([label, *lengths, duration(tally.seconds_per_answer), *accuracies])
    return TextTable(["step", "mean tokens", "median", "time an answer", *(f"pass@{k}" for k in ks)], rows)


def outcomes(audit: Audit) -> TextTable:
    rows = [
        [kind, percent(share), percent(audit.trained.outcomes[kind])]
        for kind, share in audit.base.outcomes.items()
    ]
    return TextTable(["samples", *SIDES], rows)


def diversity(audit: Audit) -> TextTable:
    measures: list[tuple[str, str, Callable[[float | None], str]]] = [
        ("token entropy, nats", "token_entropy", figure),
        ("answer entropy, nats", "answer_entropy", figure),
        ("distinct answers a problem", "distinct_answers", lambda value: figure(value, ".2f")),
        ("distinct 4-grams", "distinct_4grams", percent),
    ]
    rows = [
        [label, form(getattr(audit.base, name)), form(getattr(audit.trained, name))]
        for label, name, form in measures
    ]
    return TextTable(["variety", *SIDES], rows)


def support(audit: Audit) -> TextTable:
    counts, coverage, sharpening = audit.support, audit.tests.coverage, audit.tests.sharpening
    expanded, shrunk = (
        (sharpening.predicted_expanded, sharpening.predicted_shrunk) if sharpening else (None, None)
    )
    floor = figure(coverage.noise_floor if coverage else None, ".1f")
    return TextTable(
        [f"problems, k = {audit.k:,}", "seen", "by luck", "by sharpening"],
        [
            ["preserved, P", f"{counts.preserved:,}", "", ""],
            ["expanded, E", f"{counts.expanded:,}", floor, figure(expanded, ".1f")],
            ["shrunk, S", f"{counts.shrunk:,}", floor, figure(shrunk, ".1f")],
            ["out of support, O", f"{counts.out_of_support:,}", "", ""],
        ],
    )


def ratios(audit: Audit) -> TextTable:
    counts, sharpening = audit.support, audit.tests.sharpening
    return TextTable(
        ["ratios", ""],
        [
            ["SRR, retention: P / (P + S)", figure(counts.srr)],
            ["NDR, discovery: E / (P + E)", figure(counts.ndr)],
            ["SDS, their harmonic mean", figure(counts.sds)],
            ["NSCR, net change: (E − S) / (P + E + S)", figure(counts.nscr)],
            [
                "β, the sharpening that fits best",
                figure(sharpening.beta if sharpening else None, ".2f"),
            ],
            ["ε, the rate that k samples can miss", figure(audit.epsilon, ".3g")],
        ],
    )


def slices(audit: Audit) -> list[TextTable]:
    """Return a table for each column that the problems were split by, and one over the steps."""

    def row(label: object, part: Slice) -> list[str]:
        counts = list(vars(part.support).values())
        before, after = (percent(part.pass_at_k[side][1]) for side in SIDES)
        return [
            str(label)[:60],
            f"{before} → {after}",
            *(f"{count:,}" for count in counts[:4]),
            *(figure(ratio, ".2f") for ratio in counts[4:]),
        ]

    columns = ["pass@1", "P", "E", "S", "O", "SRR", "NDR", "SDS", "NSCR"]
    tables = []
    for name, parts in audit.by.items():
        rows = [row(label, part) for label, part in list(parts.items())[:MOST_ROWS]]
        if len(parts) > MOST_ROWS:
            rows.append([f"and {len(parts) - MOST_ROWS:,} more, in --json", *[""] * len(columns)])
        tables.append(TextTable([name, *columns], rows))
    if len(audit.history) > 2:
        # Count back from the end, so that the last step is always shown. The first is the baseline.
        stride = len(audit.history) // MOST_ROWS + 1
        steps = reversed(audit.history[:0:-stride])
        tables.append(TextTable(["step", *columns], [row(each.step, each) for each in steps]))
    return tables


def evidence(change: ChangedProblem) -> str:
    if change.exact and change.base[1] == 1:
        return " → ".join(
            f"{100 * each:.2g}%" if 1e-6 < each < 0.1 else f"{each:.0%}" for each in change.exact
        )
    return f"{change.base[0]}/{change.base[1]} → {change.trained[0]}/{change.trained[1]}"


def rarity(change: ChangedProblem) -> str | None:
    if change.rarity is None:
        return None
    found = change.rarity
    trained = (
        "" if found.trained_log10 is None else f" The trained model gives them {_power(found.trained_log10)}."
    )
    return (
        f"The base's chance of solving it is at least {_power(found.base_log10)}, "
        f"summed over the distinct solutions found ({found.solutions}).{trained}"
    )


def _power(log10: float) -> str:
    """Format 10**log10, which may be too small for a float. Round down, because it is a lower bound."""
    exponent = int(log10 // 1)
    digits = int(10 ** (log10 - exponent + 1)) / 10
    return f"{digits * 10.0**exponent:.2g}" if exponent >= -3 else f"{digits}e{exponent}"
