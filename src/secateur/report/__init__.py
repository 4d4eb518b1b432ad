"""The facts about a result, and the pages that show them."""

from secateur.report.summary import summarise

__all__ = ["summarise"]
