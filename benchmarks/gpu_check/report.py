"""What the steps find, kept in a file as they go, and the report that is made of it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

_FILE = "findings.jsonl"
_LONGEST_CELL = 400

REHEARSAL = (
    "**No GPU was used.** This is a rehearsal on the CPU, with small stand-ins for the models. It "
    "shows whether each step runs and whether the answers are right. Its speeds say nothing of a "
    "GPU, and are not held to the targets."
)


@dataclass(frozen=True)
class Finding:
    name: str
    measured: str
    target: str = ""
    is_met: bool | None = None  # None if it has no target, or was not held to it


def append(scratch: Path, finding: Finding) -> None:
    with (scratch / _FILE).open("a") as file:
        file.write(f"{json.dumps(asdict(finding))}\n")


def read(scratch: Path) -> list[Finding]:
    file = scratch / _FILE
    lines = file.read_text().splitlines() if file.exists() else ()
    return [Finding(**json.loads(line)) for line in lines]


def markdown(findings: Sequence[Finding], gpu: str | None, seconds: float) -> str:
    verdicts = [_verdict(finding) for finding in findings]
    counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("met", "MISSED", "not judged"))
    rows = [
        (finding.name, finding.measured, finding.target, verdict)
        for finding, verdict in zip(findings, verdicts, strict=True)
    ]
    table = [("What", "Found", "Target", "Verdict"), ("---",) * 4, *rows]
    parts = [
        f"# Duolane on the {gpu}" if gpu else f"# A rehearsal of the GPU check\n\n{REHEARSAL}",
        f"Targets: {counts}. It took {seconds:.0f} s.",
        "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in table),
    ]
    return "\n\n".join(parts) + "\n"


def _verdict(finding: Finding) -> str:
    if finding.is_met is None:
        return "not judged" if finding.target else ""
    return "met" if finding.is_met else "MISSED"


def _cell(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CELL].replace("|", "\\|")
