"""The sections that open a report: replies before and after training, on the task and away from it."""

from offleash.audits.comparison import Audit
from offleash.audits.drift import Drift
from offleash.audits.rewards_only import RewardAudit
from offleash.reports import figures
from offleash.reports.page import Section


def replies(audit: Audit | RewardAudit) -> Section | None:
    found, floor = audit.replies, audit.floor if isinstance(audit, Audit) else None
    tables = [figures.labels(floor)] if floor and floor.labels else []
    tables += [figures.habits(found)] if found else []
    values = {"examples": found.examples if found else [], "tables": tables}
    return Section("replies", "Replies", values) if tables else None


def drift(found: Drift | None) -> Section | None:
    return Section("drift", "Other prompts", {"drift": found}) if found else None
