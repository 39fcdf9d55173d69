"""A run as one HTML file. Each section is a module with a `section(...)` that returns blocks."""

from distlog.report.page import render

__all__ = ["render"]
