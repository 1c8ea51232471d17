"""Reports for people: the viewer, the diagnosis, and the catalogue of methods. Nothing here needs torch."""

from saltus.report.diagnosis import Diagnosis, diagnose
from saltus.report.viewer.report import view

__all__ = ["Diagnosis", "diagnose", "view"]
