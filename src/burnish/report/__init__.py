"""One offline page from the records of runs. It knows their format, and nothing of torch or of any trainer."""

from burnish.report.page import write_report

__all__ = ["write_report"]
