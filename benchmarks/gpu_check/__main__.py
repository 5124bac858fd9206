"""Checks and times Duolane on the first GPU, and writes a short report.

It needs no network and no installed Duolane: run it from the root of a checkout. Without a GPU it
rehearses every step on the CPU, at small sizes. It exits with 1 if a step fails or a target is
missed. An engine that is not installed is only left out.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.report import Finding, append, markdown, read
from benchmarks.gpu_check.steps import STEPS, Setup, Step

ROOT = Path(__file__).parents[2]
NVIDIA_OPENCL = "libnvidia-opencl.so.1"
BORROWED = 0.3  # of the later steps' time, by one that overruns. It may take twice its share
STOPPING_S = 3  # for a step that is out of time to stop its server


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "benchmarks/results/gpu-check.md")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all steps together")
    parser.add_argument("--rehearse", action="store_true", help="even if there is a GPU")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.report.parent.mkdir(parents=True, exist_ok=True)

    started_s = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = _environment(scratch)
        if not options.rehearse:
            environment = _nvidias_opencl(scratch) | environment
        Setup(scratch, must_rehearse=options.rehearse).save()
        for number, step in enumerate(STEPS):
            # Each gets its share of the time that is left, so what one spares goes to the others.
            left_s = started_s + 60 * options.minutes - time.monotonic()
            share_s = left_s * step.weight / sum(later.weight for later in STEPS[number:])
            limit_s = share_s + min(share_s, BORROWED * (left_s - share_s)) - STOPPING_S
            print(f"{step.title} ...", file=sys.stderr, flush=True)
            setup = Setup.load(scratch)
            visible = {"CUDA_VISIBLE_DEVICES": setup.uuid} if setup.uuid else {}
            if failure := _run((number, scratch, share_s), limit_s, environment | visible):
                append(scratch, _failed(step, failure))
            findings = read(scratch)
            text = markdown(findings, Setup.load(scratch).gpu, time.monotonic() - started_s)
            options.report.write_text(text)  # after each step, in case this is cut short
    print(f"\n{text}\nThis report is in {options.report}.")
    sys.exit(any(finding.is_met is False for finding in findings))


def _run(arguments: tuple[object, ...], limit_s: float, environment: dict[str, str]) -> str | None:
    """Run a step in a process of its own, since a driver may crash or hang. Says if it did."""
    command = [sys.executable, "-m", "benchmarks.gpu_check.steps", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr)
    try:
        status = process.wait(limit_s)
        return f"Its process ended with status {status}." if status else None
    except subprocess.TimeoutExpired:
        return f"It took over its {max(0, limit_s):.0f} s. See --minutes."
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOPPING_S)
        process.kill()


def _failed(step: Step, why: str) -> Finding:
    return Finding(step.title, why, step.target, is_met=False)


def _environment(scratch: Path) -> dict[str, str]:
    """Makes this checkout `duolane` for all the processes below this one, as an install would."""
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    site = scratch / "site"
    (package := site / "duolane").mkdir(parents=True)
    for name in ("server", "backends", "models"):
        (package / name).symlink_to(ROOT / name)
    (described := site / f"duolane-{release}.dist-info").mkdir()
    (described / "METADATA").write_text(f"Name: duolane\nVersion: {release}\n")
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("DUOLANE_")}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([str(site), *(str(Path(p).absolute()) for p in given)]),
        "XDG_CACHE_HOME": str(scratch / "user-cache"),  # where `model_file` keeps the models
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }


def _nvidias_opencl(scratch: Path) -> dict[str, str]:
    """A container gets NVIDIA's OpenCL library with the GPU, but no file that registers it."""
    if any(Path("/etc/OpenCL/vendors").glob("*nvidia*")):
        return {}
    try:
        ctypes.CDLL(NVIDIA_OPENCL)
    except OSError:
        return {}
    (vendors := scratch / "vendors").mkdir()
    (vendors / "nvidia.icd").write_text(f"{NVIDIA_OPENCL}\n")
    return {"OCL_ICD_VENDORS": str(vendors)}


if __name__ == "__main__":
    main()
