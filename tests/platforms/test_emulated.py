"""The tests of tests/native, on CPUs that this machine is not.

qemu stops a program at any instruction that its chosen CPU lacks, so a pass also shows that
nothing newer than the detected target ran.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import real
from support.builds import Build, build_for_arm, compile_in_place, copy_sources, old_numpy

import pyengine
from pyengine.native.kernels import TARGETS

pytestmark = pytest.mark.emulated

INSTALLED = Build(Path(pyengine.__file__).parents[1])


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return build_for_arm(tmp_path_factory.mktemp("arm"))


def assert_best_targets_pass(machines):
    """`machines` maps each build to the targets that it must detect."""

    def check(build, expected):
        assert build.targets() == expected
        # qemu gets denormal halves wrong on x86. So avx2's results are
        # judged natively, and here it need only meet no illegal instruction.
        build.pass_kernel_tests(*expected[1:], only_finish=expected[0] == "avx2")

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, machines, machines.values()))


def test_arm_cpus(arm):
    ladder = ["i8mm", "dotprod", "neon", "portable"]
    cpus = ["max,sve=off,pauth=off", "cortex-a76", "cortex-a72"]  # unused, and slow to emulate
    assert_best_targets_pass(
        {arm.under("qemu-aarch64", cpu): ladder[rank:] for rank, cpu in enumerate(cpus)}
    )


def test_x86_cpus():
    ladder = ["avx2", "ssse3", "portable"]
    without_ssse3 = INSTALLED._replace(libraries=(old_numpy(),))
    cpus = {"Haswell": INSTALLED, "Nehalem": INSTALLED, "qemu64": without_ssse3}
    assert_best_targets_pass(
        {cpus[cpu].under("qemu-x86_64", cpu): ladder[rank:] for rank, cpu in enumerate(cpus)}
    )


@pytest.mark.parametrize("cpu", ["IvyBridge", "Haswell,-f16c", "Haswell,-xsave"])
def test_part_of_avx2_is_not_enough(cpu):
    assert INSTALLED.under("qemu-x86_64", cpu).targets() == ["ssse3", "portable"]


def test_vnni_targets_through_simde(tmp_path):
    copy_sources(tmp_path)
    shutil.copytree(Path(__file__).with_name("simde"), tmp_path / "csrc", dirs_exist_ok=True)
    compile_in_place(tmp_path, "g++")
    assert Build(tmp_path).targets() == ["avx512", "avxvnni"]
    Build(tmp_path).pass_kernel_tests()


def test_clang_without_openmp(tmp_path):
    """As on a Mac that has only Apple's tools."""
    (tmp_path / "omp.h").write_text("#error no OpenMP\n")
    compile_in_place(copy_sources(tmp_path), "clang++", f"-I{tmp_path}")
    build = Build(tmp_path)
    assert build.python("-c", "import pyengine.native as n; print(n.HAS_OPENMP)") == "False\n"
    assert build.targets() == list(TARGETS)
    build.pass_kernel_tests()


def test_a_real_model_answers_on_arm(arm):
    script = (
        "import sys, pyengine; model = pyengine.load(sys.argv[1]); "
        "print(model.chat('What is the capital of France?', temperature=0, max_tokens=8))"
    )
    model = real.gguf_file("smollm2-135m", "Q4_K_M")
    reply = arm.under("qemu-aarch64", "cortex-a76").python("-c", script, model)
    assert reply == "The capital of France is Paris.\n"
