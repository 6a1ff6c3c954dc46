"""The warning that a fast path has failed."""

import warnings


def warn_of_fallback(what: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    warnings.warn(f"{what} cannot be used ({cause}), so slower code runs.", stacklevel=3)
