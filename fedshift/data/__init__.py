"""Data sets, users' files and shift scenarios."""
