"""Sharding plans: as planned, as applied and as measured."""

from distlog.analysis.plans.reading import all_plans, current_plan, planned
from distlog.analysis.plans.shapes import Plan, Traced

__all__ = ["Plan", "Traced", "all_plans", "current_plan", "planned"]
