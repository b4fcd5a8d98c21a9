"""Writes one offline page from the records of runs, without importing torch or transformers."""

from burnish.report.page import write_report

__all__ = ["write_report"]
