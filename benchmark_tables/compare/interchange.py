"""Checks on phantoms that the C++ commands and nnU-Net can use each other's files with equal results."""

import contextlib
import csv
import io
import json
import os
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import blosc2
import numpy as np
import SimpleITK as sitk
import surface_distance
from nnunetv2.ensembling.ensemble import ensemble_folders
from nnunetv2.model_sharing.model_export import export_pretrained_model
from nnunetv2.model_sharing.model_import import install_model_from_zip_file
from nnunetv2.postprocessing import remove_connected_components as postprocessing

from compare import nnunetv2_api
from compare.common import Report, create_workspace, describe_machine, has_nnunet_2_9, run_command
from compare.nnunetv2_api import read_json, read_masks

NARROW_PLANNER_YAML = (
    "plans_name: nnUNetPlans\nbase_features: 8\n2d: {max_features: 16}\n3d: {max_features: 16}\n"
)


@dataclass
class Scenario:
    name: str
    phantom_flags: tuple[object, ...] = ()
    configuration: str = "3d_fullres"
    planner: str = "ExperimentPlanner"
    trainer: str = "nnUNetTrainer"
    reader: str | None = None
    validate: bool = False
    training_flags: tuple[object, ...] = ()


SCENARIOS = [
    Scenario("Plain", validate=True),
    Scenario("ResEnc, .nii", ("--file_ending", ".nii"), planner="nnUNetPlannerResEncM"),
    Scenario(
        "2D, PNG, Adam", ("--shape", 1, 48, 48, "--file_ending", ".png"), "2d", trainer="nnUNetTrainerAdam"
    ),
    Scenario(
        "Regions, two channels, nibabel reorienting",
        ("--regions", "--channels", 2),
        reader="NibabelIOWithReorient",
    ),
    Scenario(
        "Ignore label, NRRD, SimpleITK reorienting",
        ("--ignore_label", "--file_ending", ".nrrd"),
        reader="SimpleITKIOWithReorient",
    ),
    Scenario(
        "Batch norm, 3D TIFF, linear resampling",
        ("--file_ending", ".tiff"),
        planner="nnUNetPlanner_torchres",
        trainer="nnUNetTrainerBN",
    ),
    Scenario("Cascade", configuration="3d_cascade_fullres"),
]
SCENARIOS_SINCE_2_9 = [
    Scenario(
        "Primus V3-S",
        ("--shape", 16, 24, 24, "--test_cases", 12),
        trainer="nnUNet_PrimusV3S_Trainer",
        training_flags=("--iterations", 20, "--set", "warmup_epochs=0"),
    ),
]


class InterchangeCheck:
    def __init__(self, directory: Path, dataset_id: int, scenario: Scenario) -> None:
        self.scenario, self.dataset, self.work_directory = (
            scenario,
            f"Dataset{dataset_id:03}_Phantoms",
            directory / str(dataset_id),
        )
        self.raw_directory, self.preprocessed_directory, self.results_directory = (
            Path(path) / self.dataset for path in create_workspace(directory).values()
        )
        self.is_cascade = scenario.configuration == "3d_cascade_fullres"
        self.work_directory.mkdir()

    def get_model_directory(self, configuration: str | None = None) -> Path:
        return (
            self.results_directory
            / f"{self.scenario.trainer}__nnUNetPlans__{configuration or self.scenario.configuration}"
        )

    def plan_dataset(self) -> None:
        run_command("nnunet_make_phantoms", self.raw_directory, "--cases", 6, *self.scenario.phantom_flags)
        if self.scenario.reader:
            description = read_json(self.raw_directory / "dataset.json") | {
                "overwrite_image_reader_writer": self.scenario.reader
            }
            (self.raw_directory / "dataset.json").write_text(json.dumps(description))
        (self.work_directory / "narrow.yaml").write_text(
            f"inherits_from: {self.scenario.planner}\n{NARROW_PLANNER_YAML}"
        )
        run_command(
            "nnunet_plan_and_preprocess",
            "-d",
            self.dataset,
            "-pl",
            self.work_directory / "narrow.yaml",
            "--no_pp",
        )
        if self.is_cascade:
            plans = read_json(self.preprocessed_directory / "nnUNetPlans.json")
            lowres_overrides = {
                "data_identifier": "low",
                "spacing": [2, 1.5, 1.5],
                "next_stage": "3d_cascade_fullres",
            }
            plans["configurations"] |= {
                "3d_lowres": plans["configurations"]["3d_fullres"] | lowres_overrides,
                "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
            }
            (self.preprocessed_directory / "nnUNetPlans.json").write_text(json.dumps(plans))

    def compare_preprocessing(self) -> float:
        """Returns the largest image difference between C++ and nnU-Net. nnU-Net's files stay on disk."""
        run_command("nnunet_preprocess", "-d", self.dataset)
        directory = self.preprocessed_directory / (
            "nnUNetPlans_2d" if self.scenario.configuration == "2d" else "nnUNetPlans_3d_fullres"
        )
        cpp_arrays = {file: blosc2.open(str(file), mode="r")[:] for file in directory.glob("*.b2nd")}
        nnunetv2_api.preprocess_dataset(self.dataset, self.scenario.configuration)
        max_error = 0.0
        for file, values in cpp_arrays.items():
            difference = np.abs(values - blosc2.open(str(file), mode="r")[:])
            if file.stem.endswith("_seg"):
                # Earlier versions resample labels by another rule.
                assert not has_nnunet_2_9() or not difference.any(), file
            else:
                max_error = max(max_error, float(difference.max()))
        assert max_error < 1e-4
        return max_error

    def train_model(self, configuration: str, *arguments: object) -> str:
        training_flags = (
            "--iterations",
            30,
            "--val_iterations",
            1,
            "--seed",
            0,
            "-tr",
            self.scenario.trainer,
        )
        return run_command(
            "nnunet_train",
            self.dataset,
            configuration,
            "all",
            *training_flags,
            *self.scenario.training_flags,
            *arguments,
        ).output

    def resume_in_nnunetv2(self, configuration: str, validate: bool) -> None:
        run_command("nnunet_preprocess", "-d", self.dataset)
        nnunetv2_api.resume_training(
            self.dataset,
            configuration,
            self.scenario.trainer,
            self.get_model_directory(configuration) / "fold_all/checkpoint_final.pth",
            validate,
        )

    def compare_predictions(self, name: str) -> float:
        cpp_output, baseline_output, previous_stage_output = (
            self.work_directory / f"{name}_ours",
            self.work_directory / f"{name}_theirs",
            None,
        )
        if self.is_cascade:
            previous_stage_output = self.work_directory / f"{name}_earlier"
            nnunetv2_api.predict_directory(
                self.get_model_directory("3d_lowres"),
                self.raw_directory / "imagesTs",
                previous_stage_output,
                None,
            )
        run_command(
            "nnunet_predict",
            "-m",
            self.get_model_directory(),
            "-i",
            self.raw_directory / "imagesTs",
            "-o",
            cpp_output,
            "--save_probabilities",
        )
        nnunetv2_api.predict_directory(
            self.get_model_directory(),
            self.raw_directory / "imagesTs",
            baseline_output,
            previous_stage_output,
        )
        a, b = (
            read_masks(cpp_output, self.get_model_directory()),
            read_masks(baseline_output, self.get_model_directory()),
        )
        agreement = float(np.sum((a == b) & (a > 0)) / np.sum((a > 0) | (b > 0)))
        assert agreement >= 0.998, agreement
        return agreement

    def exchange_archives(self) -> None:
        configurations = ["3d_lowres"] * self.is_cascade + [self.scenario.configuration]
        trainer, archive = self.scenario.trainer, self.work_directory / "model.zip"
        export_pretrained_model(self.dataset, str(archive), configurations, trainer, folds=["all"])
        shutil.rmtree(self.results_directory)
        run_command("nnunet_install_pretrained_model_from_zip", archive)
        archive.unlink()
        run_command(
            "nnunet_export_model_to_zip", "-d", self.dataset, "-o", archive, "-tr", trainer, "-f", "all"
        )
        shutil.rmtree(self.results_directory)
        install_model_from_zip_file(str(archive))

    def run_scenario(self) -> list[object]:
        configuration = self.scenario.configuration
        self.plan_dataset()
        difference = self.compare_preprocessing()
        if self.is_cascade:
            self.train_model("3d_lowres", "--epochs", 2)
        self.train_model(configuration, "--epochs", 2)
        cpp_checkpoint_agreement = self.compare_predictions("first")
        self.resume_in_nnunetv2(configuration, self.scenario.validate)
        self.exchange_archives()
        baseline_checkpoint_agreement = self.compare_predictions("second")
        if self.is_cascade:  # the 3d_lowres validation writes the previous-stage masks for the next training
            self.resume_in_nnunetv2("3d_lowres", validate=True)
        assert "Resuming at epoch 3" in self.train_model(configuration, "--epochs", 4, "--c")
        return [
            self.scenario.name,
            f"{difference:.0e}",
            f"{cpp_checkpoint_agreement:.3%}",
            f"{baseline_checkpoint_agreement:.3%}",
        ]

    def check_ensemble_and_postprocessing(self) -> None:
        members, model, label_directory = (
            [self.work_directory / "first_ours", self.work_directory / "second_theirs"],
            self.get_model_directory(),
            self.raw_directory / "labelsTs",
        )
        cpp_output, baseline_output = self.work_directory / "ours", self.work_directory / "theirs"
        run_command("nnunet_ensemble", "-i", *reversed(members), "-o", cpp_output)
        ensemble_folders([str(member) for member in members], str(baseline_output), num_processes=1)
        assert np.array_equal(read_masks(cpp_output, model), read_masks(baseline_output, model))

        for file in [*cpp_output.glob("*.nii.gz"), *baseline_output.glob("*.nii.gz")]:
            image = sitk.ReadImage(file)
            image[:2, :2, :2] = 2  # a separate component, for postprocessing to remove
            sitk.WriteImage(image, file)
        run_command("nnunet_determine_postprocessing", "-i", cpp_output, "-ref", label_directory)
        postprocessing.determine_postprocessing(
            str(baseline_output),
            str(label_directory),
            str(model / "plans.json"),
            str(model / "dataset.json"),
            1,
        )
        record = read_json(cpp_output / "postprocessing.json")
        expected_steps = read_json(baseline_output / "postprocessing.json")["postprocessing_kwargs"]
        assert record["postprocessing_kwargs"] == expected_steps, (record, expected_steps)
        # A step on one region may be rejected because it worsens an overlapping one.
        assert expected_steps or "--regions" in self.scenario.phantom_flags
        for key, value in read_json(baseline_output / "postprocessing.json")["postprocessed"][
            "foreground_mean"
        ].items():
            assert np.isclose(record["postprocessed"]["foreground_mean"][key], value, rtol=1e-12)

        expected = read_masks(baseline_output / "postprocessed", model)
        run_command(
            "nnunet_apply_postprocessing",
            "-i",
            cpp_output,
            "-o",
            self.work_directory / "a",
            "-pp_pkl_file",
            baseline_output / "postprocessing.json",
        )
        steps = postprocessing.load_postprocessing(str(cpp_output / "postprocessing.pkl"))
        postprocessing.apply_postprocessing_to_folder(
            str(cpp_output), str(self.work_directory / "b"), *steps, num_processes=1
        )
        assert all(np.array_equal(read_masks(self.work_directory / name, model), expected) for name in "ab")


def compute_surface_metric_error(
    directory: Path, shape: tuple[int, ...], spacing: tuple[float, ...]
) -> float:
    """Returns the largest relative difference from the surface-distance package, on random masks."""
    random, masks = np.random.default_rng(0), {}
    for case, sigma in enumerate((0.5, 1.5, 3)):
        for side in ("truth", "found"):
            noise = (
                sitk.SmoothingRecursiveGaussian(sitk.GetImageFromArray(random.normal(size=shape)), sigma)
                > 0.02
            )
            noise.SetSpacing(spacing[::-1])
            (directory / side).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(noise, directory / side / f"case{case}.nrrd")
            masks[f"case{case}", side] = sitk.GetArrayFromImage(noise) > 0
    run_command(
        "nnunet_evaluate_simple",
        directory / "truth",
        directory / "found",
        "-l",
        1,
        "--details",
        "--tolerance",
        2,
    )
    max_error = 0.0
    for row in csv.DictReader((directory / "found/summary_cases.csv").read_text("utf-8-sig").splitlines()):
        distances = surface_distance.compute_surface_distances(
            masks[row["case"], "truth"], masks[row["case"], "found"], spacing
        )
        for column, expected in {
            "hd95_mm": surface_distance.compute_robust_hausdorff(distances, 95),
            "mean_surface_distance_mm": np.mean(surface_distance.compute_average_surface_distance(distances)),
            "surface_dice": surface_distance.compute_surface_dice_at_tolerance(distances, 2),
        }.items():
            max_error = max(max_error, abs(float(row[column]) / expected - 1))
    return max_error


def main() -> None:
    report = Report(
        "interchange" if has_nnunet_2_9() else "interchange_2_8",
        f"Interchange with nnU-Net {version('nnunetv2')}",
        "In each row both sides preprocess the same phantoms. We train on nnU-Net's cases, and\n"
        "both predict with our checkpoint. nnU-Net resumes that training on our cases. Its zip is\n"
        "installed by us, and ours by it. Both predict with its checkpoint, and we resume from that.",
        f"Made by `./run compare interchange` on {describe_machine()}",
    )
    report.add_table(
        "Agreement",
        ["Scenario", "Largest image difference", "Masks, our checkpoint", "Masks, its checkpoint"],
    )
    with TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        os.environ |= create_workspace(directory) | {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}
        checks = [
            InterchangeCheck(directory, dataset_id, scenario)
            for dataset_id, scenario in enumerate(SCENARIOS + SCENARIOS_SINCE_2_9 * has_nnunet_2_9(), 1)
        ]
        for check in checks:
            with contextlib.redirect_stdout(io.StringIO()):
                row = check.run_scenario()
                if has_nnunet_2_9() and check in (checks[0], checks[3]):
                    check.check_ensemble_and_postprocessing()
            report.add_row(*row)
        if not has_nnunet_2_9():
            report.save()
            return
        report.add_text(
            "\nEnsembles and postprocessing, of labels and of regions, are identical in both directions."
        )
        error = max(
            compute_surface_metric_error(directory / "3d", (30, 40, 50), (3, 0.8, 1.1)),
            compute_surface_metric_error(directory / "2d", (90, 70), (0.7, 1.3)),
        )
        report.add_text(
            f"The surface metrics differ from `surface-distance` by at most {error:.0e}, relatively."
        )
        assert error < 1e-3
    report.save()
