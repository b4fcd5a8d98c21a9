"""Writes one offline page from the records of runs.

It must not import torch, so that `burnish report` starts quickly.
"""

from burnish.report.page import write_report

__all__ = ["write_report"]
