"""Evaluate: the facts about a result, and the tables and pages that show them."""

from secateur.report.quality import Evaluator
from secateur.report.summary import step, summarise
