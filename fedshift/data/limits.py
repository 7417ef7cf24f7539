"""The limits that docs/reference/settings.md states."""

from fedshift.errors import InputError

MOST_COLUMNS = 5_000
MOST_SITES = 10_000
MOST_CLASSES = 1_000
MOST_CATEGORIES = 1_000  # of one column
MOST_INPUTS = 20_000  # of the model, once a table's categories are spread over columns
MOST_NAME_LENGTH = 200  # of a class or a category
MOST_VALUES_IN_A_ROW = 2**20  # of an array
MOST_BYTES = 8 * 2**30  # of one file, or of one set of images once decoded

# Aggregates of fewer rows than these say too much about each of them, and stay at the site.
FEWEST_ROWS_FOR_MOMENTS = 10
FEWEST_ROWS_FOR_CATEGORY = 5
FEWEST_ROWS_FOR_TALLIES = 10  # of labelled test rows


def check_size(size: int, source: object, cure: str = "Use fewer rows.") -> None:
    if size > MOST_BYTES:
        raise InputError(f"{source} holds data over the limit of {MOST_BYTES >> 30} GB. {cure}")
