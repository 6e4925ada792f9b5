"""Builds the Cython modules, and the kernels once for each instruction set."""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction would let the compiler round one token differently in different loops.
FLAGS = ["-std=c++17", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
KERNEL_FLAGS = ["-O2", "-ftree-vectorize", "-fno-exceptions", "-fno-rtti", "-fno-wrapv"]
HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))
JOBS = os.cpu_count() or 1
LINK_FLAGS = []
OPTIONS = {}

if sys.platform == "win32":
    # The kernels need GCC's vector types. MinGW's runtime is linked in, since Python does not
    # look for DLLs on PATH, and GCC there aligns its stack too loosely for AVX.
    OPTIONS = {"build_ext": {"compiler": "mingw32"}}
    FLAGS += ["-O2", "-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"]
    LINK_FLAGS += ["-static"]
elif sys.platform == "darwin":
    # Python may ask for two CPU families in one file, but a target's flags suit only one.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


class BuildWithTargets(build_ext):
    def build_extensions(self) -> None:
        compile_openmp, link_openmp = self.openmp_flags()
        for extension in self.extensions:
            extension.extra_compile_args = FLAGS + compile_openmp + extension.extra_compile_args
            extension.extra_link_args = LINK_FLAGS
            if extension.name.endswith(".executor"):
                extension.extra_link_args = LINK_FLAGS + link_openmp
            if extension.name.endswith(".kernels"):
                self.add_targets(extension)
        self.parallel = self.parallel or JOBS
        super().build_extensions()

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        apple = (["-Xpreprocessor", "-fopenmp"], ["-lomp"])
        for flags in ((["-fopenmp"], ["-fopenmp"]), apple):
            if self.accepts(*flags, "#include <omp.h>\nint f() { return omp_get_max_threads(); }"):
                return flags
        self.warn("This compiler has no OpenMP, so pyengine will use one thread.")
        return [], []

    def add_targets(self, extension: Extension) -> None:
        table = tomllib.loads(Path("csrc/targets.toml").read_text(encoding="utf-8"))
        targets = {
            name: flags
            for family, members in table.items()
            for name, flags in members.items()
            if self.accepts(flags, [], f"#ifndef {family}\n#error\n#endif\n")
        }
        with ThreadPoolExecutor(JOBS) as pool:
            extension.extra_objects = [*pool.map(self.compile_target, targets, targets.values())]
        extension.sources.append("csrc/simd/detect.cpp")
        extension.define_macros = [(f"HAS_{name}", None) for name in targets]

    def compile_target(self, name: str, flags: list[str]) -> str:
        [compiled] = self.compiler.compile(
            ["csrc/target.cpp"],
            output_dir=str(Path(self.build_temp, name)),
            macros=[("TARGET", name)],
            extra_postargs=FLAGS + KERNEL_FLAGS + flags,
        )
        return compiled

    def accepts(self, flags: list[str], link_flags: list[str], code: str) -> bool:
        linker = self.compiler.linker_so
        if sys.platform == "darwin":
            # Python's own -arch flags may name CPU families that ARCHFLAGS leaves out.
            linker = shlex.split(re.sub(r"-arch \S+", "", shlex.join(linker)))
            linker += shlex.split(os.environ["ARCHFLAGS"])
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(code, encoding="utf-8")
            command = [*linker, *flags, source, *link_flags, "-o", f"{source}.so"]
            return subprocess.run(command, capture_output=True).returncode == 0


modules = Extension(
    "*",
    ["pyengine/*/*.pyx"],
    language="c++",
    include_dirs=["csrc"],
    depends=HEADERS,
)
directives = {"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": False}

setup(
    ext_modules=cythonize([modules], build_dir="build/cython", compiler_directives=directives),
    cmdclass={"build_ext": BuildWithTargets},
    options=OPTIONS,
)
