"""Audits estimators against the true advantage, compares methods, and checks environments for faults."""

from saltus.audit.checkup import Checkup, check_env
from saltus.audit.comparison import Comparison, merge
from saltus.audit.findings import Audit
from saltus.audit.measuring import audit
from saltus.audit.sweep import compare

__all__ = ["Audit", "Checkup", "Comparison", "audit", "check_env", "compare", "merge"]
