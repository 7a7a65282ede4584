"""Times the loading of five full-size folds through the C interface."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from compare.command_comparison import prepare_large_inputs
from compare.common import ROOT, Report, format_speedup, run_command

ROUND_COUNT = 7
LOAD_SCRIPT = """import ctypes, sys, time
library, model, start_time = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), time.perf_counter()
assert library.nnunet_load(sys.argv[2].encode(), None, ctypes.byref(model)) == 0
print(time.perf_counter() - start_time)"""


def main() -> None:
    report = Report(
        "loading",
        "Loading a model",
        "Seconds in `nnunet_load` for five folds of TotalSegmentator's network, from the page cache: the\n"
        f"median of {ROUND_COUNT} alternating runs.\n"
        "`NNUNET_BASELINE_LIBRARY` adds another build's `libnnunet.so`.",
    )
    with TemporaryDirectory() as temp_directory:
        directory, library = Path(temp_directory), ROOT / "build/lib/libnnunet.so"
        shutil.copytree(prepare_large_inputs() / "model", directory / "pth")
        for fold in range(1, 5):
            shutil.copytree(directory / "pth/fold_0", directory / f"pth/fold_{fold}")
        shutil.copytree(directory / "pth", directory / "safetensors")
        run_command("nnunet_convert_checkpoints_to_safetensors", "-i", directory / "safetensors")
        os.sync()
        runs = {"This build, .pth": (library, "pth"), "This build, .safetensors": (library, "safetensors")}
        if "NNUNET_BASELINE_LIBRARY" in os.environ:
            runs = {"Baseline, .pth": (Path(os.environ["NNUNET_BASELINE_LIBRARY"]), "pth")} | runs
        durations: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUND_COUNT):
            for name, (file, model) in runs.items():
                durations[name].append(
                    run_command("python", "-c", LOAD_SCRIPT, file, directory / model).parse_last_number()
                )
    medians = {name: sorted(values)[ROUND_COUNT // 2] for name, values in durations.items()}
    report.add_table("Five folds", ["Library and format", "Seconds", "Ratio"])
    for name, seconds in medians.items():
        report.add_row(name, seconds, format_speedup(next(iter(medians.values())), seconds))
    report.save()
