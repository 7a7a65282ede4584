"""Benchmarks the data pipeline: large scans, augmentation, and datasets with many cases."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from compare.command_comparison import COLUMNS, CommandComparison, prepare_large_inputs
from compare.common import (
    DATA_DIRECTORY,
    THREAD_COUNT,
    CommandResult,
    Report,
    create_workspace,
    format_speedup,
    run_command,
)

SINGLE_PASS_FLAGS = ("-f", 0, "--disable_tta", "-device", "cpu")


def format_non_network_fraction(result: CommandResult) -> str:
    network_seconds = float(re.findall(r"The network took ([\d.]+)", result.output)[0])
    return f"{1 - network_seconds / result.seconds:.1%}"


def benchmark_large_scans() -> None:
    report = Report(
        "large",
        "Large scans",
        "One run each, from start to exit, with the peak memory of all its processes. The scans are one\n"
        "CT of TotalSegmentator's (Apache-2.0), upsampled, with noise added; its model-made mask is cut\n"
        "down to three organs. nnU-Net gets one worker per core. Networks have TotalSegmentator's\n"
        "plans and random weights, and run one fold without mirroring.",
    )
    inputs = prepare_large_inputs()
    report.add_table("Side by side", COLUMNS)
    with TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        comparison = CommandComparison(report, directory)
        (comparison.raw_directory / "Dataset600_LargeCT").symlink_to(inputs / "Dataset600_LargeCT")
        comparison(
            "ten 512x512x200 CTs",
            "plan_and_preprocess",
            ["-d", 600],
            ["-np", THREAD_COUNT, "-npfp", THREAD_COUNT],
        )
        arguments = [
            "-i",
            inputs / "abdomen",
            "-m",
            inputs / "model",
            "-o",
            directory / "a",
            *SINGLE_PASS_FLAGS,
            "--verbose",
        ]
        # The streaming predictor finds models only by name.
        results_directory = Path(comparison.baseline_workspace["nnUNet_results"]) / "Dataset600_LargeCT"
        results_directory.mkdir()
        (results_directory / "nnUNetTrainer__nnUNetPlans__3d_fullres").symlink_to(inputs / "model")
        result = comparison(
            "a 384x320x200 CT",
            "predict_from_modelfolder",
            arguments,
            ["-o", directory / "b", "-npp", 1, "-nps", 1],
            [
                "-i",
                inputs / "abdomen",
                "-o",
                directory / "c",
                "-d",
                600,
                "-c",
                "3d_fullres",
                *SINGLE_PASS_FLAGS,
                "-npp",
                1,
                "-nps",
                1,
            ],
        )
        report.add_text(
            f"\nOur prediction spends {format_non_network_fraction(result)} of its time outside the network."
        )
    report.save()


def benchmark_whole_body() -> None:
    report = Report(
        "whole_body",
        "A whole body with 118 classes",
        "`nnunet_predict` on scans at 0.8x0.8x1 mm, made and run as for [large scans](large.md). Random\n"
        "weights give noise for a mask, which is the slowest kind to export.",
    )
    inputs = prepare_large_inputs()
    report.add_table("Time and peak memory", ["Scan", "Seconds", "GB", "Outside the network"])
    with TemporaryDirectory() as temp_directory:
        for slice_count in (400, 800):
            arguments = [
                "-i",
                inputs / f"body_{slice_count}",
                "-m",
                inputs / "model_118",
                "-o",
                temp_directory,
            ]
            result = run_command("nnunet_predict", *arguments, *SINGLE_PASS_FLAGS, "--verbose")
            report.add_row(
                f"512x512x{slice_count}",
                result.seconds,
                result.peak_gigabytes,
                format_non_network_fraction(result),
            )
    report.save()


def benchmark_augmentation() -> None:
    report = Report(
        "augmentation",
        "Augmentation",
        "Batches per second on one core, over at least 5 s for us and 15 s for nnU-Net, which reads\n"
        "our preprocessed files. Its batches include the coarser labels for deep supervision, which our\n"
        "loss makes.",
    )
    report.add_table("The default transforms", ["Data", "Patch", "Batch", "Ours", "nnU-Net", "Ratio"])
    with TemporaryDirectory() as temp_directory:
        workspace = create_workspace(Path(temp_directory))
        raw_directory = Path(workspace["nnUNet_raw"])
        run_command(
            "nnunet_convert_MSD_dataset", "-i", DATA_DIRECTORY / "data/Task04_Hippocampus", **workspace
        )
        for name in ("Dataset501_OpenKBP", "Dataset503_ThickSlice"):
            (raw_directory / name).symlink_to(DATA_DIRECTORY / "data" / name)
        run_command(
            "nnunet_make_phantoms",
            raw_directory / "Dataset504_Phantoms",
            "--cases",
            6,
            "--channels",
            4,
            "--shape",
            140,
            170,
            140,
        )
        for dataset_id, configuration in (
            (4, "3d_fullres"),
            (4, "2d"),
            (501, "3d_fullres"),
            (503, "3d_fullres"),
            (504, "3d_fullres"),
        ):
            run_command("nnunet_plan_and_preprocess", "-d", dataset_id, "-c", configuration, **workspace)
            (directory,) = Path(workspace["nnUNet_preprocessed"]).glob(f"Dataset{dataset_id:03}_*")
            plans = json.loads((directory / "nnUNetPlans.json").read_text())
            plan = plans["configurations"][configuration]
            if dataset_id == 504:
                plan["patch_size"] = [128, 128, 128]
                (directory / "nnUNetPlans.json").write_text(json.dumps(plans))
            cpp_seconds = run_command(
                "bench_augmentation", directory, "-c", configuration
            ).parse_last_number()
            baseline_seconds = run_command(
                "python",
                "-m",
                "compare.augmentation_baseline",
                directory.name,
                configuration,
                15,
                **workspace,
            ).parse_last_number()
            patch = "x".join(map(str, [len(plan["normalization_schemes"]), *plan["patch_size"]]))
            report.add_row(
                directory.name.split("_")[1],
                patch,
                plan["batch_size"],
                1 / cpp_seconds,
                1 / baseline_seconds,
                format_speedup(baseline_seconds, cpp_seconds),
            )
    report.save()


def benchmark_many_cases() -> None:
    report = Report(
        "many",
        "Many cases",
        "Phantoms of about 12x16x16 voxels. Training takes 50 steps, and validates a fifth of the cases.",
    )
    results: dict[str, list[CommandResult]] = {}
    for case_count in (500, 5000):
        with TemporaryDirectory() as temp_directory:
            workspace = create_workspace(Path(temp_directory))
            dataset, masks = Path(workspace["nnUNet_raw"]) / "Dataset001_Many", Path(temp_directory) / "masks"
            run_command(
                "nnunet_make_phantoms",
                dataset,
                "--cases",
                case_count,
                "--test_cases",
                0,
                "--shape",
                12,
                16,
                16,
            )
            plans = Path(workspace["nnUNet_preprocessed"]) / dataset.name / "nnUNetPlans.json"
            commands: dict[str, list[object]] = {
                "plan_and_preprocess": ["-d", 1],
                "train": [
                    "3d_fullres",
                    1,
                    0,
                    "--epochs",
                    1,
                    "--iterations",
                    50,
                    "--val_iterations",
                    1,
                    "-device",
                    "cpu",
                ],
                "predict": [
                    "-i",
                    dataset / "imagesTr",
                    "-o",
                    masks,
                    "-d",
                    1,
                    "-c",
                    "3d_fullres",
                    *SINGLE_PASS_FLAGS,
                ],
                "evaluate_folder": [dataset / "labelsTr", masks],
            }
            for name, arguments in commands.items():
                results.setdefault(name, []).append(run_command(f"nnunet_{name}", *arguments, **workspace))
                # Use one batch_size for both datasets: the planner would increase it with case_count.
                content = json.loads(plans.read_text())
                content["configurations"]["3d_fullres"]["batch_size"] = 8
                plans.write_text(json.dumps(content))
    report.add_table(
        "500 against 5,000", ["Command", "Seconds for 500", "For 5,000", "Factor", "MB for 500", "For 5,000"]
    )
    for name, (small_result, large_result) in results.items():
        factor = large_result.seconds / small_result.seconds
        report.add_row(
            f"`{name}`",
            small_result.seconds,
            large_result.seconds,
            factor,
            round(1e3 * small_result.peak_gigabytes),
            round(1e3 * large_result.peak_gigabytes),
        )
    report.save()
