"""Tables, figures and self-contained pages for runs and comparisons."""

from fedshift.runs.report.run import write_run_report

__all__ = ["write_run_report"]
