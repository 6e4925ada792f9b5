import numpy as np
from numpy.typing import NDArray

SOURCE_TYPES: tuple[str, ...]
TARGET_TYPES: tuple[str, ...]

def encode(data: NDArray[np.uint8], source_type: str, target_type: str) -> NDArray[np.uint8]:
    """Return the floats in `data`, which may be unaligned, as whole blocks of `target_type`.

    Runs on the calling thread, without the GIL. Raises FloatingPointError for a weight that is
    not finite or is too large for the target.
    """
