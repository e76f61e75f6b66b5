"""Find out whether a training step depends on how its batch is cut, and why. See docs/audit.md."""

from isograd.audit import adapters
from isograd.audit.diagnosis import assert_clean, audit
from isograd.audit.findings import Finding, Report

__all__ = ["Finding", "Report", "adapters", "assert_clean", "audit"]
