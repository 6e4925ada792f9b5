import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.native import before_guard_page

from pyengine.native.paging import PagingIn

MAPS = Path("/proc/self/smaps")


def resident_bytes(path):
    after = MAPS.read_text().partition(str(path))[2]
    return 1024 * int(re.search(r"Rss: +(\d+)", after)[1])


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_pages_become_resident_and_the_thread_ends(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(1 << 20))
    weights, threads = np.memmap(path, mode="r"), threading.active_count()
    assert resident_bytes(path) == 0
    with PagingIn([before_guard_page(np.ones(8192, np.uint8)), weights[:0], weights]):
        deadline = time.monotonic() + 30
        while resident_bytes(path) < weights.nbytes and time.monotonic() < deadline:
            time.sleep(0.001)
    assert resident_bytes(path) == weights.nbytes
    assert threading.active_count() == threads
