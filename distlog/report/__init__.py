"""Renders a run as one HTML file. Each section is a module whose `section` returns blocks."""

from distlog.report.page import render

__all__ = ["render"]
