"""Checks that converted nnU-Net v1 models give the masks of nnunet itself."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from compare.common import DATA_DIRECTORY, Report, run_command

TRAINING_CASE_COUNT, TEST_CASE_COUNT = 10, 3


@dataclass
class Scenario:
    name: str
    modality: str
    configuration: str = "3d_fullres"
    spacing: tuple[float, float, float] = (1, 1, 1)  # x, y, z
    zero_margin: int = 0
    folds: tuple[int, ...] = (0,)


SCENARIOS = [
    Scenario("MRI, two folds", "MRI", folds=(0, 1)),
    Scenario("CT normalisation, thick slices along x", "CT", spacing=(4, 1, 1)),
    Scenario("2D, normalised inside the non-zero mask", "MRI", "2d", zero_margin=8),
]


def write_task(scenario: Scenario, directory: Path) -> None:
    """Copies Hippocampus cases, each with another spacing, so that all but one are resampled."""
    source_directory = DATA_DIRECTORY / "data/Task04_Hippocampus"
    names = sorted(file.name for file in source_directory.glob("labelsTr/h*"))[
        : TRAINING_CASE_COUNT + TEST_CASE_COUNT
    ]
    for index, name in enumerate(names):
        suffix = "Tr" if index < TRAINING_CASE_COUNT else "Ts"
        for kind, file_name in (("images", name.replace(".nii", "_0000.nii")), ("labels", name)):
            values = sitk.GetArrayFromImage(sitk.ReadImage(source_directory / f"{kind}Tr" / name))
            if kind == "images":
                values = 100 * (values / values.mean()).astype(np.float32)
                values[:, : scenario.zero_margin, : scenario.zero_margin] = 0
            image = sitk.GetImageFromArray(np.pad(values, scenario.zero_margin))
            image.SetSpacing([edge * (0.9 + 0.05 * (index % 5)) for edge in scenario.spacing])
            (directory / f"{kind}{suffix}").mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, directory / f"{kind}{suffix}" / file_name)
    description = {
        "modality": {"0": scenario.modality},
        "labels": {"0": "background", "1": "anterior", "2": "posterior"},
        "training": [
            {"image": f"./imagesTr/{name}", "label": f"./labelsTr/{name}"}
            for name in names[:TRAINING_CASE_COUNT]
        ],
        "test": [],
    }
    (directory / "dataset.json").write_text(json.dumps(description))


def read_masks(directory: Path) -> np.ndarray:
    return np.concatenate(
        [sitk.GetArrayFromImage(sitk.ReadImage(file)).ravel() for file in sorted(directory.glob("*.nii.gz"))]
    )


def run_scenario(scenario: Scenario, directory: Path) -> list[object]:
    task = "Task001_Hippocampus"
    environment = {
        "nnUNet_raw_data_base": directory,
        "nnUNet_preprocessed": directory / "preprocessed",
        "RESULTS_FOLDER": directory / "results",
        "nnUNet_n_proc_DA": 1,
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1,  # v1 predates the default; the checkpoints are written here
    }
    task_directory = directory / "nnUNet_raw_data" / task
    write_task(scenario, task_directory)
    run_command("nnUNet_plan_and_preprocess", "-t", 1, "-tf", 1, "-tl", 1, **environment)
    images = task_directory / "imagesTs"
    run_command(
        "python",
        "-m",
        "compare.v1_baseline",
        task,
        scenario.configuration,
        images,
        directory / "theirs",
        *scenario.folds,
        **environment,
    )
    (model_directory,) = directory.glob(f"results/nnUNet/*/{task}/*")
    run_command(
        "nnunet_convert_v1_model",
        "-i",
        model_directory,
        "-o",
        directory / "model",
        "--dataset_json",
        task_directory / "dataset.json",
    )
    run_command(
        "nnunet_predict", "-m", directory / "model", "-i", images, "-o", directory / "ours", "-device", "cpu"
    )
    run_command(
        "nnUNetv2_predict_from_modelfolder",
        "-m",
        directory / "model",
        "-i",
        images,
        "-o",
        directory / "v2",
        "-f",
        *scenario.folds,
        "-device",
        "cpu",
        "-npp",
        1,
        "-nps",
        1,
    )
    expected = read_masks(directory / "theirs")
    agreements = [
        np.sum((actual == expected) & (expected > 0)) / np.sum((actual > 0) | (expected > 0))
        for actual in (read_masks(directory / "ours"), read_masks(directory / "v2"))
    ]
    assert agreements[0] >= 0.998, agreements
    return [scenario.name, int(np.sum(expected > 0)), *(f"{agreement:.3%}" for agreement in agreements)]


def main() -> None:
    report = Report(
        "v1",
        "Models of nnU-Net v1",
        f"nnunet {version('nnunet')} plans each task, made from Hippocampus cases "
        "with varied spacings, briefly trains a\n"
        f"narrow network, and predicts {TEST_CASE_COUNT} cases "
        "with mirroring and one postprocessing step. The figures are\n"
        "the agreement with its masks on the foreground. nnunetv2 "
        "also loads a converted model, but applies its\n"
        "own order of preprocessing, averages logits, and does not postprocess. "
        "Such weak networks magnify that.",
    )
    report.add_table("The converted model", ["Scenario", "Foreground voxels", "Ours", "nnunetv2"])
    for scenario in SCENARIOS:
        with TemporaryDirectory() as temp_directory:
            report.add_row(*run_scenario(scenario, Path(temp_directory)))
    report.save()
