"""Builds copies of the package with other compilers, and runs them on other CPUs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zlib
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "pyengine-tests")


def run(*command, allowed=(0,), **how):
    done = subprocess.run(command, capture_output=True, text=True, **how)
    assert done.returncode in allowed, f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


class Build(NamedTuple):
    """A compiled copy of the package, and the interpreter that can import it."""

    folder: Path
    interpreter: tuple = (sys.executable,)
    libraries: tuple = ()

    def python(self, *arguments, **how):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*self.libraries, self.folder])),
            "PYTHONSAFEPATH": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        environment.pop("OPENBLAS_CORETYPE", None)  # it would name this machine's CPU
        return run(*self.interpreter, *arguments, env=environment, cwd=PROJECT, **how)

    def under(self, emulator, cpu):
        return self._replace(interpreter=(emulator, "-cpu", cpu, *self.interpreter))

    def targets(self):
        """What detection offers, best first."""
        return self.python(
            "-c", "from pyengine.native import kernels; print(*kernels.TARGETS)"
        ).split()

    def pass_kernel_tests(self, *skipped_targets, only_finish=False):
        # An emulated process cannot start another, as the test of the environment does.
        unwanted = " or ".join(["test_the_environment", *skipped_targets])
        arguments = ["-q", "--tb=line", "-p", "no:cacheprovider", "-k", f"not ({unwanted})"]
        allowed = (0, 1) if only_finish else (0,)
        report = self.python("-m", "pytest", *arguments, "tests/native", allowed=allowed)
        assert " passed" in report.splitlines()[-1]
        print(*self.interpreter[:3], report.splitlines()[-1])


def copy_sources(folder):
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("csrc", "pyengine"):
        shutil.copytree(PROJECT / name, folder / name, ignore=compiled)
    shutil.copy(PROJECT / "setup.py", folder)
    return folder


def compile_in_place(folder, compiler, flags="", **variables):
    """Only the kernels are optimised, by their own flags: the rest would double the time."""
    variables |= {"CC": compiler, "CXX": compiler, "CPPFLAGS": f"-O0 {flags}"}
    variables |= {"LDSHARED": f"{compiler} -shared", "LDCXXSHARED": f"{compiler} -shared"}
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    run(*command, env=os.environ | variables, cwd=folder)


def build_with_sanitizers(folder, *targets):
    """A process that runs this build ends at its first bad access or undefined operation."""
    listing = copy_sources(folder) / "csrc/targets.toml"
    families = tomllib.loads(listing.read_text(encoding="utf-8")).values()
    flags = {name: flags for family in families for name, flags in family.items()}
    # Optimising the instrumented kernels fully would take minutes.
    lines = [f"{name} = {[*flags[name], '-Og']}\n" for name in dict.fromkeys(targets)]
    listing.write_text("".join(["[__GNUC__]\n", *lines]), encoding="utf-8")
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    compile_in_place(folder, "g++", checks)

    # Python is not linked with C++'s library, which the sanitizer must find as it starts.
    names = ["libasan.so", "libstdc++.so"]
    preloaded = ":".join(run("g++", f"-print-file-name={name}").strip() for name in names)
    variables = [f"LD_PRELOAD={preloaded}", "ASAN_OPTIONS=detect_leaks=0", "PYTHONMALLOC=malloc"]
    return Build(folder, ("env", *variables, sys.executable))


def cached(fill, *arguments):
    """The folder that `fill(folder, *arguments)` makes, once. Nothing is installed."""
    folder = CACHE / f"{fill.__name__}-{zlib.crc32(repr(arguments).encode()):08x}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        fill(partial, *arguments)
        partial.rename(folder)
    return folder


def debian_arm64(root, *packages):
    state = root / "apt"
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::status": state / "status",
    }
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    for archive in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", archive, root)
    shutil.rmtree(state)
    for link in root.rglob("*"):
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(root / target.relative_to("/"), link.parent))


def wheels(folder, machine, python_version, *requirements):
    options = [
        f"--target={folder}",
        f"--python-version={python_version}",
        "--only-binary=:all:",
        *(f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 37)),
    ]
    run(sys.executable, "-m", "pip", "install", *options, *requirements)


def old_numpy():
    """The last NumPy whose wheels run on an x86 CPU without SSE4.2."""
    return cached(wheels, "x86_64", sysconfig.get_python_version(), "numpy<2.4")


def build_for_arm(folder):
    """The build runs only `under` an emulator."""
    root = cached(debian_arm64, "python3", "libpython3-dev", "libgomp1", "libstdc++6")
    python, headers = (root / "usr/bin/python3").resolve(), root / "usr/include"
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    version = python.name.removeprefix("python")
    libraries = cached(wheels, "aarch64", version, "pytest", *project["dependencies"])

    flags = f"-I{headers / python.name} -idirafter {headers}"
    compile_in_place(
        copy_sources(folder), "aarch64-linux-gnu-g++", flags, SETUPTOOLS_EXT_SUFFIX=".so"
    )
    return Build(folder, ("-L", root, python), (libraries,))
