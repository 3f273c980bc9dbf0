"""What the command line adds to a run, for use with your own Trainer."""

from lit_align.callbacks.export import Export
from lit_align.callbacks.report import Report
from lit_align.callbacks.summary import Summary

__all__ = ["Export", "Report", "Summary"]
