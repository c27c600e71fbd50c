"""What the doctor found, as lines for people and as figures for programs."""

import logging
from dataclasses import dataclass, field
from typing import Any

from w2v.training.distributed.process_group import ProcessGroup

logger = logging.getLogger(__name__)


@dataclass
class Finding:
    topic: str
    text: str
    figures: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # with its fix


@dataclass
class Findings:
    group: ProcessGroup
    found: list[Finding] = field(default_factory=list)

    def add(self, own: list[Finding]) -> None:
        """Every rank calls it, and gets every rank's. Those that read alike are kept once."""
        for finding in {(f.topic, f.text): f for f in self.group.gather(own)}.values():
            self.found.append(finding)
            mark = "  <- PROBLEM" if finding.problem else ""
            logger.info(f"{finding.topic:12}{finding.text}{mark}")

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(finding.problem for finding in self.found if finding.problem))
