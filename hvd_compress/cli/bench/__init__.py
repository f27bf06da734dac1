"""`hvd-compress bench`: the arguments, and which process does the timing."""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

from ..._version import __version__
from ...kernels import Native
from .. import environment, launch, links
from ..errors import CommandError
from ..hosts import Layout
from . import methods, report, turns

_MODELS = {
    "torch": ["wide", "deep", "resnet50", "gpt2", "small", "waiting"],
    "keras": ["wide", "deep", "small"],
}
_MODELS_HELP = (
    f"{', '.join(_MODELS['torch'])}, or MODULE:FUNCTION, where the function gives a torch model, a "
    "batch and, if need be, a function from the model's output to the loss; default: wide"
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", nargs="?", choices=["steps", "kernels"], default="steps", help="default: steps")
    add("--methods", nargs="+", type=methods.plain, metavar="METHOD", help=methods.HELP)
    add(
        "--device",
        type=lambda text: text.strip().lower(),
        choices=["cpu", "cuda"],
        help="default: cpu, but cuda for steps if each rank has a GPU",
    )
    add("--json", type=Path, default=Path("bench.json"), help="default: bench.json")
    add("--plot", type=Path, help="default: the JSON file's name with .png")
    add = parser.add_argument_group("steps").add_argument
    add("--models", nargs="+", metavar="MODEL", default=["wide"], help=_MODELS_HELP)
    add("--frameworks", nargs="+", choices=list(_MODELS), help="default: the first installed")
    add("--links", nargs="+", type=_link, help="such as 100mbit or 2.5gbit; default: loopback")
    add("--ranks", nargs="+", type=_count, help="on one host, each with a link; default: 2")
    add("--hosts", nargs="+", type=_layout, help="such as 2x4 or 3+1, each host with a link")
    add("--rtt", nargs="+", type=_rtt, help="round trips between --hosts, such as 50ms; default: 0")
    add("--rounds", type=_count, help=f"turns of each method; default: {turns.ROUNDS}")
    add(
        "--steps",
        type=_count,
        help=f"timed steps in a turn; default: {turns.STEPS}. Without this and --rounds, a slow "
        f"method takes fewer, so that its turns last about {turns.SECONDS} s in all",
    )
    add = parser.add_argument_group("kernels").add_argument
    sizes = [16_384, 10**6, 25_600_000, 10**8]
    add("--sizes", nargs="+", type=_count, default=sizes, help="default: 16384 1M 25.6M 100M")


def run(args: argparse.Namespace) -> int:
    args.plot = args.plot or args.json.with_suffix(".png")
    for method in args.methods or ():
        methods.check(method, args.what)
    args.frameworks = args.frameworks or [_default_framework(args.what)]
    args.horovod = environment.has_horovod() and not launch.under_torchrun()
    args.device = args.device or ("cpu" if args.hosts else None)
    _check(args)
    if args.what == "kernels":
        from . import kernels

        rows = kernels.measure(args.methods or methods.KERNELS, args.sizes, args.device)
    elif launch.is_a_rank():
        rows = _timer(args.frameworks[0]).measure(_job(args, args.frameworks[0], "own network"))
    else:
        places = [*(args.ranks or ()), *(args.hosts or ())] or [2]
        cases = places, args.links or ["loopback"], args.rtt or [0], args.frameworks
        rows = [
            row
            for ranks, link, rtt, framework in itertools.product(*cases)
            for row in _launch(ranks, _job(args, framework, link, rtt))
        ]
    if rows:  # Only rank 0 has any.
        print(report.table(args.what, rows))
        args.json.write_text(report.as_json({"machine": _machine(args), args.what: rows}))
        print(f"Wrote {args.json}. {report.plot(args.what, rows, args.plot)}")
    return 0


def _check(args: argparse.Namespace) -> None:
    for framework in ["torch"] if args.what == "kernels" else args.frameworks:
        package = "tensorflow" if framework == "keras" else framework
        if package not in environment.frameworks():
            raise CommandError(f"this needs {package}: run `pip install {package}`")
        for name in args.models:
            if framework == "torch" and ":" in name:
                importlib.import_module(f"{__name__}.workload").find(name)
            elif name not in _MODELS[framework]:
                known = _MODELS_HELP if framework == "torch" else ", ".join(_MODELS[framework])
                raise CommandError(f"{framework} has no model {name}; --models takes {known}")
        if args.device == "cuda":
            _check_gpus(args, package)
    wanted = [*args.frameworks, *(args.methods or ())] if args.what == "steps" else []
    if not args.horovod and (unmet := [w for w in wanted if w == "keras" or w.startswith("hvd-")]):
        fix = "start it with horovodrun" if environment.has_horovod() else "run install-horovod"
        raise CommandError(f"{unmet[0]} needs Horovod; {fix}, or leave it out")
    if any(method.startswith(methods.FSDP) for method in wanted):
        _check_fsdp(args)
    if launch.is_a_rank():
        placed = args.links or args.ranks or args.hosts or args.rtt
        if placed or len(args.frameworks) > 1 or args.what == "kernels":
            raise CommandError(
                "under a launcher this times the steps of one framework, on those ranks and their "
                "network; run it directly for kernels, --links, --ranks, --hosts, --rtt or "
                "several frameworks"
            )
        return
    if any(args.rtt or ()) and (args.ranks or not args.hosts):
        raise CommandError("--rtt is between hosts; lay all ranks out with --hosts, such as 2x1")
    for path in (args.json, args.plot):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise CommandError(f"cannot write {path}; give a file in a folder that exists")


def _check_fsdp(args: argparse.Namespace) -> None:
    version = environment.frameworks().get("torch", "0.0")
    if tuple(map(int, version.split(".")[:2])) < (2, 13):
        raise CommandError("FSDP2's methods need torch 2.13 or later: run `pip install -U torch`")
    for layout in args.hosts or ():
        layout.mesh()


def _check_gpus(args: argparse.Namespace, package: str) -> None:
    framework = importlib.import_module(package)
    if package == "torch":
        seen = framework.cuda.device_count()
    else:
        seen = len(framework.config.list_physical_devices("GPU"))
    if not seen:
        raise CommandError(f"{package} sees no GPU; use --device cpu, or check its driver")
    if args.what == "kernels" or launch.is_a_rank():
        return
    if args.hosts:
        raise CommandError("--hosts would give each host the same GPUs; use --device cpu with it")
    if seen < (wanted := max(args.ranks or [2])):
        raise CommandError(
            f"{wanted} ranks need a GPU each, and {package} sees {seen}; give fewer --ranks, or "
            "run `hvd-compress bench kernels --device cuda`"
        )


def _default_framework(what: str) -> str:
    only_tensorflow = list(environment.frameworks()) == ["tensorflow"]
    return "keras" if only_tensorflow and what == "steps" else "torch"


def _job(args: argparse.Namespace, framework: str, link: str, rtt: float = 0) -> dict[str, Any]:
    timed = args.methods or (methods.STEPS if args.horovod else methods.WITHOUT_HOROVOD)
    # An idle Horovod still polls its peers, which would take from the others' cores and link.
    idle = framework == "torch" and all(map(methods.is_distributed, set(timed) - {methods.ALONE}))
    return {
        "framework": framework,
        "link": link,
        "rtt": rtt,
        "methods": timed,
        "horovod": args.horovod and (launch.is_a_rank() or not idle),
        **{name: getattr(args, name) for name in ("models", "rounds", "steps", "device")},
    }


def _timer(framework: str) -> Any:
    return importlib.import_module(f"{__name__}.{framework}_steps")


def _launch(ranks: int | Layout, job: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "rows.json")
        arguments = ["-m", f"{__name__}.rank", json.dumps(job), str(result)]
        how = {name: job[name] for name in ("link", "rtt", "horovod")}
        if launch.run_ranks(ranks, arguments, **how).returncode:
            raise CommandError("a rank failed; see its message above, and `hvd-compress doctor`")
        rows: list[dict[str, Any]] = json.loads(result.read_text())
        return rows


def _machine(args: argparse.Namespace) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", described)
    gpu = {}
    if args.device == "cuda" and "torch" in args.frameworks:
        gpu["gpu"] = importlib.import_module("torch").cuda.get_device_name()
    return {
        **gpu,
        "processor": name[1] if name else platform.machine(),
        "cores": os.cpu_count(),
        "isa": Native().isa,
        "hvd_compress": __version__,
        **environment.frameworks(),
    }


def _link(text: str) -> str:
    try:
        return links.name_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rtt(text: str) -> float:
    try:
        return links.rtt_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _layout(text: str) -> Layout:
    try:
        layout = Layout.parse(text)
    except ValueError:
        layout = None
    if layout is None or len(layout.sizes) < 2 or not layout.in_blocks:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a layout of several hosts, such as 2x4 (2 hosts of 4 ranks) or 3+1 "
            "(each host's ranks)"
        )
    return layout


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)([km]?)", text.lower())
    count = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 4, 16K or 25.6M")
    return count
