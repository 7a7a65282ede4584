"""Calls nnU-Net's Python API in this process, to avoid its start-up time for each step."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from compare.common import has_nnunet_2_9, run_command

CPU = torch.device("cpu")


def read_json(file: Path) -> Any:
    return json.loads(file.read_text())


def preprocess_dataset(dataset: str, configuration: str) -> None:
    raw_directory, directory = (
        Path(os.environ[name]) / dataset for name in ("nnUNet_raw", "nnUNet_preprocessed")
    )
    plans, description = (
        PlansManager(str(directory / "nnUNetPlans.json")),
        read_json(directory / "dataset.json"),
    )
    configuration_manager = plans.get_configuration(configuration)
    output = directory / configuration_manager.data_identifier
    shutil.rmtree(output)
    output.mkdir()
    for name, files in get_filenames_of_train_images_and_targets(str(raw_directory), description).items():
        DefaultPreprocessor(verbose=False).run_case_save(
            str(output / name), files["images"], files["label"], plans, configuration_manager, description
        )
    if has_nnunet_2_9():
        run_command(
            "nnUNetv2_extract_sampling_locations", "-d", int(dataset[7:10]), "-c", configuration, "-np", 1
        )


def resume_training(
    dataset: str, configuration: str, trainer_name: str, checkpoint: Path, validate: bool
) -> None:
    """Trains one more short epoch from `checkpoint`, and writes a new final checkpoint."""
    trainer = get_trainer_from_args(dataset, configuration, "all", trainer_name, device=CPU)
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch, trainer.num_epochs = 2, 1, 3
    trainer.load_checkpoint(str(checkpoint))
    assert trainer.current_epoch == 2
    for parameter in trainer.network.parameters():
        state = trainer.optimizer.state[parameter]
        assert state and all(value.shape == parameter.shape for key, value in state.items() if key != "step")
    trainer.run_training()
    if validate:
        trainer.perform_actual_validation(save_probabilities=False)


def predict_directory(model: Path, images: Path, output: Path, previous_stage_output: Path | None) -> None:
    output.mkdir()
    predictor = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    predictor.predict_from_files_sequential(
        str(images),
        str(output),
        save_probabilities=True,
        folder_with_segs_from_prev_stage=str(previous_stage_output) if previous_stage_output else None,
    )


def read_masks(directory: Path, model: Path) -> Any:
    """Reads all masks in `directory` with the model's reader, and returns them as one flat array."""
    reader = PlansManager(str(model / "plans.json")).image_reader_writer_class()
    files = sorted(directory.glob("*" + read_json(model / "dataset.json")["file_ending"]))
    return np.concatenate([reader.read_seg(str(file))[0].ravel() for file in files])
