"""Input size limits. They exceed realistic use, so that a mistaken value is rejected early."""

from jitaikit.errors import InputError

MAX_LOG_BYTES = 2_000_000_000
# A workbook is decompressed into memory, where it takes many times its size on disk.
MAX_WORKBOOK_BYTES = 200_000_000
MAX_PARTICIPANTS = 100_000
MAX_DAYS = 3_660
MAX_SLOTS = 288
# Participants * days * slots.
MAX_DECISION_POINTS = 50_000_000
MAX_FEATURES = 200
MAX_ARMS = 12
MAX_RESAMPLES = 100_000
# Questions * participants * resamples. Two numbers are stored for each.
MAX_NULL_SCORES = 50_000_000
MAX_JOBS = 1_024


def check_count(subject: str, count: int, limit: int, minimum: int = 1) -> None:
    """Raise `InputError` unless `count` is an integer from `minimum` to `limit`.

    `subject` begins the message, as in "The number of days".
    """
    if isinstance(count, bool) or not hasattr(count, "__index__") or not minimum <= count <= limit:
        raise InputError(
            f"{subject} must be a whole number from {minimum} to {limit:,}, not {count}."
        )


def check_file_size(file_name: object, byte_count: int, limit: int) -> None:
    """Raise `InputError` if a log file's `byte_count` exceeds `limit`."""
    if byte_count > limit:
        raise InputError(
            f"{file_name} holds {byte_count:,} bytes, above the limit of {limit:,}. "
            "Save only the columns that the study uses, as CSV or Parquet."
        )
