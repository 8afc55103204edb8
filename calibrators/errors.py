"""What a user can get wrong about logits, labels or a saved calibration."""


class DataError(Exception):
    """The data cannot be used as given. The message names the cause and the remedy."""


class TooLargeError(DataError):
    """The data are past a stated limit."""
