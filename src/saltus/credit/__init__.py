"""Credit assignment: estimators turn the rewards of episodes into advantages. Nothing here needs torch."""

from saltus.credit.calling import inputs_of as inputs_of
from saltus.credit.catalogue import Listing, methods
from saltus.credit.contract import Assignment, Context, Credit, method
from saltus.credit.estimators import Estimator, assign, estimator

__all__ = [
    "Assignment",
    "Context",
    "Credit",
    "Estimator",
    "Listing",
    "assign",
    "estimator",
    "method",
    "methods",
]
