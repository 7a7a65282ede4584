"""Generates large scans by upsampling one CT, and models with random weights. Both are cached.

Runs as a separate process, because a child process inherits its parent's peak memory (ru_maxrss).
"""

import itertools
import json
import pickle
import shutil
import sys
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from compare.common import DATA_DIRECTORY
from compare.network_baseline import PlannedNetwork

Spacing = tuple[float, float, float]
SOURCE_DIRECTORY = DATA_DIRECTORY / "data/abdomen_ct"


def read_upsampled(name: str, size: tuple[int, int, int], mode: str) -> Any:
    image: Any = nibabel.load(SOURCE_DIRECTORY / name)
    values = torch.from_numpy(np.ascontiguousarray(image.get_fdata(dtype=np.float32).T))
    return torch.nn.functional.interpolate(values[None, None], size[::-1], mode=mode)[0, 0].numpy()


def save_nifti(values: Any, spacing: Spacing, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values.T, np.diag([*spacing, 1])), file)


def save_ct(size: tuple[int, int, int], spacing: Spacing, file: Path) -> None:
    """Adds Gaussian noise, without which the file would compress far better than a real scan."""
    values = read_upsampled("example_ct.nii.gz", size, "trilinear")
    values += 12 * np.random.default_rng(0).standard_normal(values.shape, np.float32)
    save_nifti(values.astype(np.int16), spacing, file)


def write_cts(dataset: Path) -> None:
    size = (512, 512, 200)
    label_lookup = np.zeros(256, np.uint8)
    label_lookup[[5, 2, 3, 1]] = 1, 2, 2, 3
    mask = label_lookup[
        read_upsampled("example_seg_fast_force_split.nii.gz", size, "nearest").astype(np.uint8)
    ]
    for i in range(10):
        spacing = (0.68 + 0.03 * i, 0.68 + 0.03 * i, (1.5, 2.0, 1.25, 2.5, 1.0)[i % 5])
        save_ct(size, spacing, dataset / f"imagesTr/ct_{i}_0000.nii.gz")
        save_nifti(mask, spacing, dataset / f"labelsTr/ct_{i}.nii.gz")
    labels = {"background": 0, "liver": 1, "kidneys": 2, "spleen": 3}
    description = {
        "channel_names": {"0": "CT"},
        "labels": labels,
        "numTraining": 10,
        "file_ending": ".nii.gz",
    }
    (dataset / "dataset.json").write_text(json.dumps(description))


def write_model(directory: Path, class_count: int | None) -> None:
    plans = DATA_DIRECTORY / "planner/totalsegmentator"
    (directory / "fold_0").mkdir(parents=True)
    description = json.loads((plans / "dataset.json").read_text())
    if class_count:
        description["labels"] = {"background": 0} | {f"class {i}": i for i in range(1, class_count)}
    (directory / "dataset.json").write_text(json.dumps(description))
    for name in ("plans.json", "nnUNetPlans.json"):
        shutil.copy(plans / "nnUNetPlans.json", directory / name)
    torch.manual_seed(0)
    checkpoint = {
        "network_weights": PlannedNetwork(directory, "nnUNetPlans", "3d_fullres", False).network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
        "current_epoch": 1,
    }
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")


def write_predictions(dataset: Path, output_directory: Path) -> None:
    """Writes perturbed masks and their probabilities for two cases and two ensemble members."""
    random = np.random.default_rng(0)
    for member, case in itertools.product(range(2), range(2)):
        directory, file = output_directory / f"member_{member}", dataset / f"labelsTr/ct_{case}.nii.gz"
        directory.mkdir(parents=True, exist_ok=True)
        ground_truth, properties = SimpleITKIO().read_seg(str(file))
        mask = np.roll(ground_truth[0].astype(np.uint8), 2 + member, axis=1)
        mask[tuple(random.integers(0, edge, 200) for edge in mask.shape)] = 1
        SimpleITKIO().write_seg(mask, str(directory / file.name), properties)
        np.savez(
            directory / f"ct_{case}.npz",
            probabilities=np.stack([np.where(mask == c, np.float32(0.7), np.float32(0.1)) for c in range(4)]),
        )
        properties |= {
            "shape_before_cropping": mask.shape,
            "bbox_used_for_cropping": [[0, edge] for edge in mask.shape],
            "shape_after_cropping_and_before_resampling": mask.shape,
        }
        (directory / f"ct_{case}.pkl").write_bytes(pickle.dumps(properties))
        shutil.copy(dataset / "dataset.json", directory)
        shutil.copy(DATA_DIRECTORY / "planner/totalsegmentator/nnUNetPlans.json", directory / "plans.json")
        (output_directory / "truth").mkdir(exist_ok=True)
        shutil.copy(file, output_directory / "truth")


def main() -> None:
    directory = Path(sys.argv[1])
    if (directory / "complete").exists():
        return
    shutil.rmtree(directory, ignore_errors=True)
    write_cts(directory / "Dataset600_LargeCT")
    save_ct((384, 320, 200), (0.95, 0.95, 1.7), directory / "abdomen/scan_0000.nii.gz")
    for slice_count in (400, 800):
        save_ct((512, 512, slice_count), (0.8, 0.8, 1.0), directory / f"body_{slice_count}/scan_0000.nii.gz")
    write_predictions(directory / "Dataset600_LargeCT", directory / "predictions")
    write_model(directory / "model", None)
    write_model(directory / "model_118", 118)
    (directory / "complete").touch()


if __name__ == "__main__":
    main()
