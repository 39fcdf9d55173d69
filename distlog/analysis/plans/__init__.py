"""These modules read sharding plans: as planned, as applied and as measured."""

from distlog.analysis.plans.reading import all_plans, current_plan, planned, plans_in_use
from distlog.analysis.plans.shapes import Plan, SourcedPlan

__all__ = ["Plan", "SourcedPlan", "all_plans", "current_plan", "planned", "plans_in_use"]
