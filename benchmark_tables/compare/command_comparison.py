"""Runs a C++ command and its nnU-Net counterpart in separate workspaces, and adds a report row."""

import os
from collections.abc import Sequence
from pathlib import Path

from compare.common import (
    CommandResult,
    Report,
    create_workspace,
    format_speedup,
    has_nnunet_2_9,
    run_command,
)

COLUMNS = ["Command", "Ours, s", "nnU-Net", "Ratio", "Our GB", "nnU-Net"]


def prepare_large_inputs() -> Path:
    directory = Path(os.environ["NNUNET_CACHE"]) / "inputs"
    run_command("python", "-m", "compare.inputs", directory)
    # Warm the page cache, so that the command that runs first is not the only one to read from disk.
    for file in directory.rglob("*.*"):
        with file.open("rb") as stream:
            while stream.read(1 << 20):
                pass
    return directory


class CommandComparison:
    def __init__(self, report: Report, directory: Path) -> None:
        self.report = report
        self.cpp_workspace = create_workspace(directory / "ours")
        self.baseline_workspace = create_workspace(directory / "theirs") | {
            "nnUNet_raw": self.cpp_workspace["nnUNet_raw"]
        }
        self.raw_directory = Path(self.cpp_workspace["nnUNet_raw"])

    def __call__(
        self,
        title: str,
        command: str,
        arguments: list[object],
        baseline_arguments: list[object],
        streaming_arguments: Sequence[object] = (),
    ) -> CommandResult:
        """With `streaming_arguments`, the faster of nnU-Net's two predictors counts."""
        cpp_result = run_command(f"nnunet_{command}", *arguments, **self.cpp_workspace)
        baseline_result = run_command(
            f"nnUNetv2_{command}", *arguments, *baseline_arguments, **self.baseline_workspace
        )
        if streaming_arguments and has_nnunet_2_9():
            streaming_result = run_command(
                "nnUNetv2_predict_streaming", *streaming_arguments, **self.baseline_workspace
            )
            title += f" (classic {baseline_result.seconds:.0f} s, streaming {streaming_result.seconds:.0f} s)"
            baseline_result = min(baseline_result, streaming_result, key=lambda result: result.seconds)
        timing_cells = (
            cpp_result.seconds,
            baseline_result.seconds,
            format_speedup(baseline_result.seconds, cpp_result.seconds),
        )
        self.report.add_row(
            f"`{command}`, {title}", *timing_cells, cpp_result.peak_gigabytes, baseline_result.peak_gigabytes
        )
        return cpp_result
