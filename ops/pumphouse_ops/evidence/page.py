"""The reports as one HTML page, for a reviewer."""

from collections.abc import Sequence
from datetime import UTC, datetime
from html import escape
from importlib.resources import files
from string import Template

from pumphouse_ops.evidence.advice import next_action
from pumphouse_ops.evidence.report import Report, summary


def html(reports: Sequence[Report]) -> str:
    """Return the page for these reports, of which the last must be the gate."""
    gate = reports[-1]
    own = dict.fromkeys(
        blocker for report in reports[:-1] for each in report.findings for blocker in each.blockers
    )
    notes = [f"<li><b>{escape(each)}</b> {escape(next_action(each))}</li>" for each in own]
    notes += [f"<li>{escape(each)}</li>" for each in gate.warnings]
    at = datetime.fromtimestamp(gate.live.collected_at if gate.live else 0, UTC)
    return Template((files(__package__) / "page.html").read_text("utf-8")).substitute(
        colour=_colour(gate.blockers),
        verdict="Not ready for promotion" if gate.blockers else "Ready for promotion",
        subject=escape(
            f"{gate.stream.source_dataset} ({gate.stream.source}) to "
            f"{gate.stream.target_dataset} ({gate.stream.sink}), "
            f"measured {at:%Y-%m-%d %H:%M} UTC"
        ),
        notes="\n".join(notes),
        reports="\n".join(map(_section, reports)),
    )


def _colour(blockers: Sequence[str]) -> str:
    return "red" if blockers else "green"


def _section(report: Report) -> str:
    rows = (
        f'<tr><td>{each.name}</td><td class="{_colour(each.blockers)}">'
        f"{escape(', '.join(one.partition('.')[2] for one in each.blockers) or 'passed')}</td>"
        f"<td>{escape(summary(each))}</td></tr>"
        for each in report.findings
    )
    colour = _colour(report.blockers)
    heading = f'<h2>{report.kind.title} <span class="{colour}">{colour}</span></h2>'
    return f"{heading}<table>{''.join(rows)}</table>"
