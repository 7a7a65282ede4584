"""Runs commands with time and memory measurement, and writes Markdown reports."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA_DIRECTORY = Path(os.environ.get("NNUNET_TEST_DATA", ROOT.parent / "shared")).resolve()
THREAD_COUNT = len(os.sched_getaffinity(0))


def has_nnunet_2_9() -> bool:
    return tuple(int(part) for part in version("nnunetv2").split(".")[:2]) >= (2, 9)


@dataclass
class CommandResult:
    output: str
    seconds: float
    peak_gigabytes: float  # peak memory of the process and its descendants

    def parse_last_number(self) -> float:
        return float(self.output.split()[-1])


def measure_pss_bytes(pid: int) -> int:
    """Returns the proportional set size of `pid` and its descendants, so that shared pages count once."""
    total_bytes = 0
    with suppress(OSError, IndexError):
        total_bytes += 1024 * int(
            re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[0]
        )
        for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
            total_bytes += sum(measure_pss_bytes(int(child)) for child in children_file.read_text().split())
    return total_bytes


def make_environment(**env_overrides: object) -> dict[str, str]:
    path = os.pathsep.join([str(ROOT / "build/bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path} | {key: str(value) for key, value in env_overrides.items()}


def run_command(*arguments: object, **env_overrides: object) -> CommandResult:
    """Runs an executable from build/bin or the Python environment. Raises RuntimeError if it fails."""
    command = [str(word) for word in arguments]
    start_time = time.perf_counter()
    with subprocess.Popen(
        command,
        env=make_environment(**env_overrides),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout is not None
        memory_samples, stop_event = [0], threading.Event()

        def sample_memory() -> None:
            while not stop_event.wait(1):
                memory_samples.append(measure_pss_bytes(process.pid))

        threading.Thread(target=sample_memory, daemon=True).start()
        output = process.stdout.read()
        stop_event.set()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
    return CommandResult(
        output, time.perf_counter() - start_time, max(usage.ru_maxrss * 1024, *memory_samples) / 1e9
    )


def create_workspace(directory: Path) -> dict[str, str]:
    names = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
    for name in names:
        (directory / name).mkdir(parents=True, exist_ok=True)
    return {name: str(directory / name) for name in names}


def get_simd_flags() -> list[str]:
    flags = Path("/proc/cpuinfo").read_text().split()
    return [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    name, family, model = (
        re.findall(rf"^{key}\s*: (.*)$", cpu_info, re.M)[0] for key in ("model name", "cpu family", "model")
    )
    simd_flags = ", ".join(get_simd_flags())
    package_versions = ", ".join(
        f"{package} {version(package)}" for package in ("nnunetv2", "torch", "openvino")
    )
    return (
        f"{THREAD_COUNT} cores of {name} (family {family}, model {model}; {simd_flags}). {package_versions}."
    )


class Report:
    """A Markdown file in benchmark_tables/, written by save(), so that a failed run keeps the old file."""

    def __init__(self, name: str, title: str, method: str, provenance: str = "") -> None:
        self.file = ROOT / "benchmark_tables" / f"{name}.md"
        self.lines: list[str] = []
        provenance = provenance or f"Made by `./run compare {name}` on {describe_machine()}"
        self.add_text(f"# {title}\n\n{provenance}\n\n{method}")

    def add_text(self, text: str) -> None:
        print(text, flush=True)
        self.lines.append(text)

    def add_table(self, heading: str, columns: Sequence[str]) -> None:
        self.add_text(f"\n## {heading}\n")
        self.add_row(*columns)
        self.add_text("|" + "---|" * len(columns))

    def add_row(self, *cells: object) -> None:
        self.add_text(
            "| "
            + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
            + " |"
        )

    def save(self) -> None:
        self.file.write_text("\n".join(self.lines) + "\n")


def format_speedup(baseline_seconds: float, cpp_seconds: float) -> str:
    return f"**{baseline_seconds / cpp_seconds:.2f}x**"
