"""A base class for values that have cached properties and are pickled for other ranks."""

from typing import Any


class PicklesSnapshot:
    def __getstate__(self) -> dict[str, Any]:
        # Rank 0's thread may cache another property during the pickling, so pickle gets a copy.
        return self.__dict__.copy()
