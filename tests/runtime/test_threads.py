import os

import pytest
from support.runtime import EXACT, afresh, in_child, load, random_tokens

from pyengine.native.threads import usable_cores


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


PAIRS = each_cpu("topology/thread_siblings_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
IN_GROUP = {"proc/self/cgroup": "0::/a/b"}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/x",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(8), 8),
        (PAIRS, range(8), 4),
        (PAIRS, [0, 4, 5], 2),
        (PAIRS, [3], 1),
        (each_cpu("cpu_capacity", [414] * 4 + [1024] * 4), range(8), 4),
        (each_cpu("cpu_capacity", [414] * 4 + [1024] * 4), range(3), 3),
        (each_cpu("cpu_capacity", [250] * 4 + [820] * 3 + [1024]), range(8), 4),
        ({"sys/devices/cpu_atom/cpus": "2-6,7"}, range(8), 2),
        ({"sys/devices/cpu_atom/cpus": "2-7"}, [4, 5, 6], 3),
        (IN_GROUP | {"sys/fs/cgroup/a/b/cpu.max": "150000 100000"}, range(8), 1),
        (IN_GROUP | {"sys/fs/cgroup/a/b/cpu.max": "20000 100000"}, range(8), 1),
        (IN_GROUP | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, range(8), 8),
        (IN_GROUP | {"sys/fs/cgroup/a/cpu.max": "300000 100000"}, range(8), 3),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200000}, range(8), 2),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1}, range(8), 8),
    ],
)
def test_usable_cores(tmp_path, files, allowed, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(set(allowed), tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_one_allowed_cpu_means_one_thread(folders):
    program = """
        import os, sys, pyengine
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(pyengine.load(sys.argv[1]).info.threads)
    """
    assert in_child(program, folders()) == "1\n"


def test_more_threads_than_cores_give_the_same_reply(folders, model):
    with load(folders(), threads=8) as crowded:
        prompt = random_tokens(200)
        assert afresh(crowded, prompt, **EXACT) == afresh(model, prompt, **EXACT)


def test_a_thread_that_outlives_the_main_one_can_load_and_generate(folders):
    program = """
        import sys, threading, pyengine

        def work():
            threading.main_thread().join()
            model = pyengine.load(sys.argv[1], threads=1)
            print(len(model.generate([5], max_tokens=2, ignore_eos=True).tokens))

        threading.Thread(target=work).start()
    """
    assert in_child(program, folders()) == "2\n"
