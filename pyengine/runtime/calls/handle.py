"""What streams and jobs have in common."""

from abc import ABC, abstractmethod
from typing import Self


class Handle(ABC):
    """Work under way, which stops when its `with` block ends or when nobody holds it."""

    @abstractmethod
    def close(self) -> None:
        """Stop the work. It does not block, and may be called from any thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
