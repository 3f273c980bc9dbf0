"""What the command line adds to a run, for use with your own Trainer, and a log of generated replies."""

from lit_align.callbacks.export import Export
from lit_align.callbacks.keep_best import KeepBest
from lit_align.callbacks.replies import LogReplies
from lit_align.callbacks.report import Report
from lit_align.callbacks.summary import Summary

__all__ = ["Export", "KeepBest", "LogReplies", "Report", "Summary"]
