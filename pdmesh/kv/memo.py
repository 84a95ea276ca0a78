"""A base for values that have cached properties and are sent to ranks."""

from typing import Any


class Memoising:
    def __getstate__(self) -> dict[str, Any]:
        # A copy, since rank 0's thread may cache one more while this is pickled for the others.
        return self.__dict__.copy()
