"""Run the tests and the benchmark on an NVIDIA card, and print one page of results.

It runs from a checkout, with whatever this Python has: it installs nothing, and needs no network.
What needs a missing package is skipped by name. It ends within 8 minutes, and its exit status is 0
only if every test that could run has passed, and every result of the benchmark was right.
Any other arguments go to pytest.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = "tests/backends/gpu"
ESSENTIAL = ("numpy", "llvmlite", "ml_dtypes", "onnx", "cuda.bindings", "pytest", "typer", "rich")
PACKAGES = (
    *("numpy", "llvmlite", "onnx", "cuda-bindings", "nvmath-python", "nvidia-cudnn-frontend"),
    "torch",
)
DEADLINES = {"card": 30, "shared": 280, "alone": 320, "benchmark": 470}
"""The seconds from the start by which each step must end."""
MOST_WORKERS, MOST_LINES, WIDTH = 12, 8, 200
NOTHING_SELECTED = 5
"""An exit status of pytest."""

CARD = """
from narrowcast.backends.registry import open_device
card = open_device("cuda")
print("%s, %s, a driver for CUDA %d.%d" % (card.model, card.target.name, *card.driver_version))
"""


def is_importable(module):
    try:
        return util.find_spec(module) is not None
    except ImportError:
        return False


def versions():
    """Each package's, with a note where that is older than the project asks for."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = " ".join([*project["dependencies"], *project["optional-dependencies"]["cuda"]])
    oldest = dict(re.findall(r"([\w-]+)>=([\d.]+)", wanted))

    def numbers(version):
        return [int(part) for part in re.findall(r"\d+", version)]

    for name in PACKAGES:
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield f"no {name}"
        else:
            is_old = numbers(version) < numbers(oldest.get(name, "0"))
            yield f"{name} {version}" + (f" (older than {oldest[name]})" if is_old else "")


class Session:
    def __init__(self, folder, minilm):
        self.folder, self.start = folder, time.monotonic()
        paths = [ROOT / "src", ROOT / "tests", ROOT / "tests" / "helpers", os.getenv("PYTHONPATH")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONUNBUFFERED": "1",
            "NARROWCAST_CACHE_DIR": tempfile.mkdtemp(prefix="narrowcast-kernels-"),
            **({"MINILM_FILE": str(minilm.resolve())} if minilm else {}),
        }

    def run(self, step, *arguments):
        """A step's exit status, or None if it ran out of time, and all that it printed."""
        log = self.folder / f"{step}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self.environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            status = process.wait(max(self.start + DEADLINES[step] - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, log.read_text(errors="replace").strip()

    def test(self, step, *options):
        """Each test's outcome, reason and name. A run that broke off counts as one failure."""
        report = self.folder / f"{step}.jsonl"
        report.write_text("")
        options += ("--tb=short", "--continue-on-collection-errors")
        options += ("-p", "no:cacheprovider", "-p", "outcomes", f"--outcomes={report}")
        status, output = self.run(step, "-m", "pytest", *options)
        whole_lines = report.read_text().split("\n")[:-1]
        outcomes = [json.loads(line)[:3] for line in whole_lines]
        has_failed = any(outcome == "failed" for outcome, _, _ in outcomes)
        if status not in (0, NOTHING_SELECTED) and not (status == 1 and has_failed):
            reason = "it ran out of time" if status is None else output.rpartition("\n")[2]
            outcomes.append(("failed", reason, "the run itself"))
        return outcomes


def print_outcomes(outcomes):
    counts = Counter(outcome for outcome, _, _ in outcomes)
    print("Tests:", ", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "skipped")))
    for kind in ("failed", "skipped"):
        names = defaultdict(list)
        for outcome, reason, name in outcomes:
            if outcome == kind:
                names[reason].append(name)
        for reason, group in sorted(names.items(), key=lambda x: -len(x[1]))[:MOST_LINES]:
            example = f", as {group[0]}" if kind == "failed" else ""
            print(f"    {len(group)} {kind}{example}: {reason}"[: 2 * WIDTH if example else WIDTH])
        if len(names) > MOST_LINES:
            print(f"    and for {len(names) - MOST_LINES} more reasons")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--logs", type=Path, help="a folder for the whole output")
    parser.add_argument("--minilm", type=Path, help="MiniLM's ONNX file, in place of the hub's")
    parser.add_argument("--ready", action="store_true", help="only say whether Python has enough")
    options, for_pytest = parser.parse_known_args()
    needed = (*ESSENTIAL, "torch") if options.ready else ESSENTIAL
    if missing := [module for module in needed if not is_importable(module)]:
        return f"{sys.executable} lacks {', '.join(missing)}"
    if options.ready:
        return 0

    folder = (options.logs or Path(tempfile.mkdtemp(prefix="narrowcast-gpu-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    session = Session(folder, options.minilm)
    print(f"Python {sys.version.split()[0]},", ", ".join(versions()), flush=True)
    status, output = session.run("card", "-c", CARD)
    print(output.rpartition("\n")[2] or "The driver does not answer", flush=True)
    if status != 0:
        return 1

    workers = min(os.cpu_count() or 1, MOST_WORKERS)
    parallel = [f"--numprocesses={workers}"] if is_importable("xdist") else []
    outcomes = session.test("shared", TESTS, "-m", "gpu and not whole_card", *parallel, *for_pytest)
    outcomes += session.test("alone", TESTS, "-m", "gpu and whole_card", *for_pytest)
    print_outcomes(outcomes)
    status, output = session.run("benchmark", "-m", "benchmarks.gpu")
    print("\n".join(line[:WIDTH] for line in output.splitlines()[-30:]))
    if status is None:
        print("The benchmark ran out of time")
    print(f"{time.monotonic() - session.start:.0f} s; the whole output is in {folder}")
    kinds = {outcome for outcome, _, _ in outcomes}
    return int(status != 0 or "failed" in kinds or "passed" not in kinds)


if __name__ == "__main__":
    sys.exit(main())
