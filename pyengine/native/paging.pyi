from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

class PagingIn:
    """While it is entered, a thread reads each page of the arrays, as far as it gets."""

    def __init__(self, arrays: Iterable[NDArray[np.uint8]]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
