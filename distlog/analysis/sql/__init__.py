"""SQL over one run or many."""

from distlog.analysis.sql.query import Answer, ask, parses
from distlog.analysis.sql.views import VIEWS

__all__ = ["VIEWS", "Answer", "ask", "parses"]
