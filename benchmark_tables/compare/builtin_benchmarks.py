"""Runs the built-in benchmarks: nnunet_benchmark and the benchmark trainers."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from compare.common import DATA_DIRECTORY, Report, create_workspace, run_command


def prepare_hippocampus(directory: str) -> dict[str, str]:
    workspace = create_workspace(Path(directory))
    run_command("nnunet_convert_MSD_dataset", "-i", DATA_DIRECTORY / "data/Task04_Hippocampus", **workspace)
    run_command("nnunet_plan_and_preprocess", "-d", 4, "-c", "3d_fullres", **workspace)
    return workspace


def run_benchmark_trainer(trainer: str, *arguments: object, **workspace: str) -> dict[str, float]:
    output = run_command(
        "nnunet_train", "3d_fullres", trainer, 4, 0, "-device", "cpu", *arguments, **workspace
    ).output
    seconds, waiting_percent = re.findall(r"Fastest epoch: ([\d.]+) s, of which ([\d.]+)%", output)[0]
    return {"seconds": float(seconds), "waiting": float(waiting_percent)}


def benchmark_ranks() -> None:
    report = Report(
        "ranks",
        "Two CPU ranks",
        "Hippocampus `3d_fullres` with a whole batch of 8 and one thread for each rank: the fastest of 3\n"
        "epochs of 5 steps and 1 validation step.",
    )
    report.add_table("Scaling", ["Ranks", "Seconds", "Speed-up"])
    arguments = (
        "--threads",
        1,
        "--epochs",
        3,
        "--iterations",
        5,
        "--val_iterations",
        1,
        "--set",
        "batch_size=8",
    )
    with TemporaryDirectory() as temp_directory:
        workspace = prepare_hippocampus(temp_directory)
        epoch_seconds = [
            run_benchmark_trainer(
                "nnUNetTrainerV2_5epochs", "-num_gpus", rank_count, *arguments, **workspace
            )["seconds"]
            for rank_count in (1, 2)
        ]
    for rank_count, seconds in enumerate(epoch_seconds, 1):
        report.add_row(rank_count, seconds, epoch_seconds[0] / seconds)
    report.save()


def benchmark_standard_table() -> None:
    report = Report(
        "standard",
        "The standard table",
        "From `nnunet_benchmark --steps 1 -device cpu`. The published times are those of GPUs.",
    )
    with TemporaryDirectory() as temp_directory:
        run_command(
            "nnunet_benchmark",
            "--steps",
            1,
            "-device",
            "cpu",
            "-o",
            temp_directory,
            **create_workspace(Path(temp_directory)),
        )
        report.add_text("\n" + (Path(temp_directory) / "benchmark.md").read_text().rstrip())
    report.save()


def benchmark_five_epochs() -> None:
    report = Report(
        "five_epochs",
        "The benchmark trainers",
        "The fastest of five whole epochs of Hippocampus `3d_fullres`, fold 0.",
    )
    report.add_table("Seconds", ["Trainer", "Fastest epoch", "Waiting for data, %"])
    with TemporaryDirectory() as temp_directory:
        workspace = prepare_hippocampus(temp_directory)
        for trainer in ("nnUNetTrainerV2_5epochs", "nnUNetTrainerV2_5epochs_dummyLoad"):
            report.add_row(f"`{trainer}`", *run_benchmark_trainer(trainer, **workspace).values())
    report.save()
