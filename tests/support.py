"""What tests of every kind share."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hvd_compress
from hvd_compress.cli import hosts
from hvd_compress.cli.errors import CommandError

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"

#: One compressor for each way through the codecs.
CONFIGS = {
    "none": {"compressor": "none"},
    "fp16": {"compressor": "fp16"},
    "bf16": {"compressor": "bf16"},
    "onebit": {"compressor": "onebit"},
    "onebit-plain": {"compressor": "onebit", "rotate": False},
    "onebit-unscaled": {"compressor": "onebit", "scaling": False},
    "sketch": {"compressor": "sketch"},
    "sketch-40": {"compressor": "sketch", "ratio": 40},
    "sketch-400": {"compressor": "sketch", "ratio": 400},
    "quantize-2": {"compressor": "quantize", "bits": 2},
    "quantize-4": {"compressor": "quantize", "bits": 4},
    "quantize-8": {"compressor": "quantize", "bits": 8},
    "quantize-rotated": {"compressor": "quantize", "bits": 2, "rotate": True},
    "dithering": {"compressor": "dithering"},
    "dithering-natural": {"compressor": "dithering", "partition": "natural", "normalize": "l2"},
    "dithering-fed": {"compressor": "dithering", "levels": 2, "ef": True},
    "topk": {"compressor": "topk", "k": 0.05},
    "topk-half": {"compressor": "topk", "k": 40, "wire_dtype": "float16"},
    "randomk": {"compressor": "randomk", "k": 0.1},
    "randomk-half": {"compressor": "randomk", "k": 0.1, "wire_dtype": "bfloat16", "ef": False},
    "powersgd": {"compressor": "powersgd", "rank": 2},
    "powersgd-batched": {"compressor": "powersgd", "batched": True, "wire_dtype": "bfloat16"},
    "auto": {"compressor": "auto"},
}
#: Those that the first release had.
FIRST_CONFIGS = [name for name in CONFIGS if not name.startswith("sketch")]
#: One for each codec, for the tests that are slow.
MAIN = ["fp16", "onebit", "sketch", "quantize-4", "dithering", "topk", "randomk", "powersgd"]
_ON_GLOO = "import horovod.runner.launch as h; h.gloo_built = lambda **_: True; h.run_commandline()"
#: `horovodrun --gloo`, less the import of TensorFlow by which it learns that Gloo is there.
GLOO_RUN = [sys.executable, "-c", _ON_GLOO, "--gloo"]
TRAINER_CODE = r"\b(transformers|accelerate|lightning)\.[A-Z]"


def make(name, **options):
    """A compressor from CONFIGS that leaves no tensor out for being small."""
    return hvd_compress.from_config({**CONFIGS[name], "min_bytes": 0, **options})


def normal(shape, *seed):
    return np.random.default_rng([7, *seed]).standard_normal(shape, np.float32)


def relative_error(got, wanted):
    wanted = np.asarray(wanted, np.float64)
    return np.linalg.norm(np.asarray(got, np.float64) - wanted) / np.linalg.norm(wanted)


def assert_same_bits(got, wanted):
    """But any NaN stands for any other."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(got, wanted)
    numbers = got == got
    assert got[numbers].tobytes() == wanted[numbers].tobytes()


def code_blocks(page):
    """A page's Python. A diff is given as it is after the change."""
    for kind, code in re.findall(r"^```(python|diff)\n(.*?)^```", page.read_text(), re.M | re.S):
        lines = code.splitlines()
        yield "\n".join(line[1:] for line in lines if line[:1] != "-") if kind == "diff" else code


def require_program(name, package):
    """A missing tool skips its tests on a developer's machine, and fails them in CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} needs {package}")
    return path


def run(command, timeout=300, check=True, cwd=ROOT, python=sys.executable, **env):
    """The finished command, with its output in `stdout`. A time-out ends all that it started."""
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONFAULTHANDLER": 1, **env}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in env.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            _fail("timed out", command, process.communicate(timeout=60)[0])
    if check and process.returncode:
        _fail(f"exit status {process.returncode}", command, output)
    return subprocess.CompletedProcess(command, process.returncode, output)


def _fail(how, command, output):
    """A launch may fail only once, so its whole output is kept."""
    (folder := ROOT / "build" / "failed").mkdir(parents=True, exist_ok=True)
    log = folder / f"{time.strftime('%m%d-%H%M%S')}-{os.getpid()}.log"
    log.write_text(f"{shlex.join(map(str, command))}\n{how}\n{output}")
    pytest.fail(f"{how}, as {log} shows in full:\n{output[-20000:]}", pytrace=False)


def seeds(default):
    """Those of a random loop. Each launch may name its own, so that none repeats another's."""
    return range(*map(int, os.environ.get("CASES_SEEDS", default).split(":")))


def through(spec):
    """What goes before a command to run it with that compressor, if there is one."""
    return [sys.executable, "-m", "hvd_compress.cli", "run", spec, "--"] if spec else []


def horovodrun(ranks, *arguments, python=sys.executable, spec=None, **how):
    """Run `python arguments` on local ranks."""
    stock = [Path(python).with_name("horovodrun"), *["--gloo"] * (python == sys.executable)]
    launcher = stock if spec or python != sys.executable else GLOO_RUN
    launcher = [*launcher, "-np", ranks, "--start-timeout", 120]
    return run([*through(spec), *launcher, python, *arguments], python=python, **how)


def torchrun(ranks, *arguments, python=sys.executable, spec=None, **how):
    """Run a script, or `-m module`, on local ranks."""
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint localhost:0 --local-addr localhost"
    launcher = [*through(spec), python, "-m", "torch.distributed.run", *rendezvous.split()]
    how = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, **how}
    return run([*launcher, "--nproc-per-node", ranks, *arguments], python=python, **how)


def assert_learns_digits(ranks, example, least_accuracy, **how):
    """Run an example under torchrun. Guessing scores 10%."""
    done = torchrun(ranks, ROOT / "examples" / f"train_{example}.py", "--epochs", 2, **how)
    accuracy, ratio = re.search(r"accuracy ([\d.]+)%.* ([\d.]+) times", done.stdout).groups()
    assert float(accuracy) > least_accuracy and float(ratio) > 25


def on_hosts(layout, *arguments, launcher="horovodrun", python=sys.executable, rtt=0, **how):
    """Run `python arguments` on ranks laid out as hosts, such as "2x2". See `hosts.command`."""
    try:
        command = hosts.command(hosts.Layout.parse(layout), arguments, launcher, 0, python, rtt)
    except CommandError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return run(command, python=python, **{"PYTHONPATH": ROOT, **how})
