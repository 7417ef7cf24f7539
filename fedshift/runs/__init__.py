"""The run folder: results, checkpoints and the report."""
