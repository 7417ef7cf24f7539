"""Label-shift mathematics, on NumPy and SciPy alone."""
