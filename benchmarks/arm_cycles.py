"""Instructions and modelled cycles of the ARM matrix kernels, without an ARM machine.

    python -m benchmarks.arm_cycles [--mca llvm-mca-22] [--formats Q4_0 ...] [TARGET:CPU ...]

qemu lists the instructions that a kernel executes, and llvm-mca schedules that list on its model of
a CPU, in which every load hits the first-level cache and every branch is predicted. Figures are for
one token, 4 rows and 32 columns. It needs g++-aarch64-linux-gnu, qemu-user and LLVM 19 or later.
"""

import argparse
import functools
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).parents[1] / "csrc"
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-strict-aliasing"]
FORMATS = ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "F16"]
MACHINES = ["neon:cortex-a72", "dotprod:neoverse-n1", "dotprod:neoverse-n2", "i8mm:neoverse-n2"]
COLUMNS = 2048
PREFILL_TOKENS = 24  # half of them must fill whole tiles too
MARK = "yield"


class Cost(NamedTuple):
    instructions: float
    cycles: float

    def __str__(self) -> str:
        return f"{self.instructions:8.1f}{self.cycles:7.2f}"


def run(*command: str | Path, given: str | None = None) -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def compile_driver(target: str, folder: Path) -> Path:
    targets = tomllib.loads((CSRC / "targets.toml").read_text(encoding="utf-8"))["__aarch64__"]
    program = folder / target
    flags = [*FLAGS, *targets[target], f"-I{CSRC}", f'-DTARGET_HEADER="simd/{target}.h"', "-static"]
    if not program.exists():
        run("aarch64-linux-gnu-g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", program)
    return program


@functools.cache
def disassemble(program: Path) -> dict[int, str]:
    """Each instruction by its address. Those that name an address name their own."""
    listing = run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", program)
    listing = re.sub(r"[0-9a-f]+ <.*", ".", listing)
    lines = re.findall(r"^ +([0-9a-f]+):\t(.*)", listing, re.MULTILINE)
    return {int(address, 16): instruction for address, instruction in lines}


def trace(program: Path, code: dict[int, str], *arguments: str) -> tuple[list[str], str]:
    """The instructions that run between the program's two marks, and what it prints."""
    log = program.with_suffix(".log")
    logging = ["-singlestep", "-d", "exec,nochain", "-D", str(log)]
    printed = run("qemu-aarch64", "-cpu", "max,sve=off", *logging, program, *arguments)
    addresses = re.findall(r"\[[0-9a-f]+/([0-9a-f]+)/", log.read_text(encoding="utf-8"))
    executed = [code[int(address, 16)] for address in addresses]
    start = executed.index(MARK) + 1
    return executed[start : executed.index(MARK, start)], printed


def modelled_cycles(instructions: list[str], mca: str, cpu: str) -> int:
    # llvm-mca would charge 100 cycles for a call, whose instructions are already in the list.
    source = "\n".join(line for line in instructions if not re.match(r"(bl|blr|ret)\b", line))
    views = ["-all-views=false", "-summary-view"]
    report = run(mca, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1", *views, given=source)
    return int(report.partition("Total Cycles:")[2].split()[0])


def measure(program: Path, name: str, mca: str, cpu: str) -> list[Cost]:
    """Decode; prefill; and the tile alone, which is what further tokens add to a prefill."""
    code = disassemble(program)

    def cost(tokens: int) -> Cost:
        instructions, rows = trace(program, code, name, str(COLUMNS), str(tokens))
        units = tokens * int(rows) / 4 * COLUMNS / 32
        return Cost(len(instructions) / units, modelled_cycles(instructions, mca, cpu) / units)

    prefill = cost(PREFILL_TOKENS)
    half = cost(PREFILL_TOKENS // 2)
    tile = Cost(*(2 * whole - part for whole, part in zip(prefill, half, strict=True)))
    return [cost(1), prefill, tile]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("machines", nargs="*", default=MACHINES, metavar="TARGET:CPU")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--mca", default="llvm-mca", help="the llvm-mca program")
    args = parser.parse_args()

    print(f"{'Instructions, cycles':28}{'decode':>15}{f'{PREFILL_TOKENS} tokens':>15}{'tile':>15}")
    with tempfile.TemporaryDirectory() as folder:
        for machine in args.machines:
            target, cpu = machine.split(":")
            program = compile_driver(target, Path(folder))
            for name in args.formats:
                costs = measure(program, name, args.mca, cpu)
                print(f"{machine:22}{name:6}", *costs, sep="", flush=True)


if __name__ == "__main__":
    main()
