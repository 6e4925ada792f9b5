"""Fuzzes one reader with atheris. A damaged file must give a result or a `pyengine.Error`.

    python tests/fuzz.py TARGET FOLDER -max_total_time=600

Any other exception is printed once for each place that raises it, and its input is kept in FOLDER.
Give such a file as a further argument to run it alone. Other flags are libFuzzer's.
"""

import os
import random
import re
import resource
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pyengine"]):
    from support.forms import FORMS, SMALL, STRUCTURE
    from support.models import FAMILIES, tiny_model
    from support.runtime import EXACT, KINDS, load, outcome, random_tokens

    import pyengine
    from pyengine.checkpoints import (  # noqa: F401  later imports would not be instrumented
        as_language_model,
        ggml_dialect,
        ggml_reader,
        gguf_reader,
        safetensors_reader,
    )
    from pyengine.checkpoints.nemo import dialect, reader  # noqa: F401

LIMITS = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=2000000", "-mutate_depth=2"]
ADDRESS_SPACE = 4 << 30
WINDOW = 48
SETTING = re.compile(rb'(?<=: )("[^"]*"|[-+.\w]+|\[[^][]*\]|\{[^{}]*\})')  # in JSON or YAML
ODD_VALUES = b'0 1 -1 3 0.5 1e99 NaN 99999999999 null true "" "x" [] [0] [[]] {} {"":0}'.split()


def read_tensors(source):
    with pyengine.open_checkpoint(source) as checkpoint:
        for tensor in checkpoint.tensors.values():
            tensor.numpy()
        as_language_model(checkpoint)


def generate(source):
    with load(source) as model:
        model.generate("Hello there", max_tokens=2, seed=0)


def model_file(form, check, folder, family="llama"):
    source, path = form(tiny_model(family, folder, **SMALL if family == "llama" else {}))
    return path, partial(check, source)


def cache_file(family, suffix, folder):
    """Whatever becomes of a saved prompt, the reply must stay the same."""
    source, cache = tiny_model(family, folder), folder / "cache"

    def reply():
        with load(source, cache_dir=cache) as model:
            return outcome(model.generate(random_tokens(330), **EXACT))

    def check():
        assert reply() == expected

    expected = reply()
    return min(cache.glob(f"*{suffix}")), check


def readers(*names):
    return [partial(model_file, FORMS[name], read_tensors) for name in names]


# Each case writes its files into a folder, and returns the one to damage and what to run then.
TARGETS = {
    "gguf": readers("gguf"),
    "ggml": readers("ggml", "gpt2 ggml"),
    "safetensors": readers("safetensors"),
    "pickle": readers("pytorch", "old pytorch"),
    "nemo": readers("nemo ranks", "nemo zarr", "nemo torch_dist"),
    "cache": [
        partial(cache_file, "llama", ".tail"),
        *map(partial, [cache_file] * 3, KINDS, [".page", ".window", ".recurrent"]),
    ],
    "generate": [partial(model_file, form, generate) for form in FORMS.values()],
    "families": [
        partial(model_file, FORMS[name], generate, family=family)
        for name in ("gguf", "config")
        for family in FAMILIES
    ],
}


def mutate(data, most, seed):
    """Most of a file is weights, and all of it hangs on offsets: so aim at text, and keep sizes."""
    chance = random.Random(seed)
    if chance.random() < 0.5 and (settings := list(SETTING.finditer(data, 1))):
        setting = chance.choice(settings)
        odd = chance.choice(ODD_VALUES).ljust(len(setting[0]))
        return (data[: setting.start()] + odd + data[setting.end() :])[:most]
    spots = [found.start() for found in STRUCTURE.finditer(data, 1)]
    if not spots or chance.random() < 0.1:
        return atheris.Mutate(data, most)
    spot = chance.choice(spots)
    start = max(1, chance.randint(spot - WINDOW, STRUCTURE.match(data, spot).end()))
    old = data[start : start + WINDOW]
    new = atheris.Mutate(old, len(old))
    return data[:start] + new + old[len(new) :] + data[start + len(old) :]


def attempt(cases, findings, data):
    """The first byte chooses the case, and the rest is the file."""
    path, check = cases[data[0] % len(cases) if data else 0]
    path.unlink(missing_ok=True)  # an earlier model may still map it
    path.write_bytes(data[1:])
    try:
        check()
    except pyengine.Error:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if frame.filename.startswith(pyengine.__path__[0])]
        place = (ours or frames)[-1]
        kept = findings / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if not kept.exists():
            kept.write_bytes(data)
            print(f"Finding {kept}:", traceback.format_exc(), file=sys.stderr, sep="\n")


def main(target, folder, *arguments):
    findings = Path(folder)
    findings.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="work-", dir=findings))
    cases = [case(work / str(number)) for number, case in enumerate(TARGETS[target])]
    (corpus := work / "corpus").mkdir()
    for number, (path, check) in enumerate(cases):
        check()
        (corpus / str(number)).write_bytes(bytes([number]) + path.read_bytes())
    if all(argument.startswith("-") for argument in arguments):
        arguments = (*arguments, str(corpus))

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    flags = [sys.argv[0], *LIMITS, f"-artifact_prefix={findings}{os.sep}", *arguments]
    atheris.Setup(flags, partial(attempt, cases, findings), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
