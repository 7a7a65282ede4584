"""Compares exported models in ONNX Runtime and OpenVINO with nnU-Net's network on the same checkpoints."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import openvino
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from compare.common import Report, create_workspace, run_command

MODELS = [
    ("Plain", "ExperimentPlanner", "3d_fullres", "nnUNetTrainer", "0"),
    ("ResEnc", "nnUNetPlannerResEncM", "3d_fullres", "nnUNetTrainer", "0"),
    ("2D, two folds", "ExperimentPlanner", "2d", "nnUNetTrainer", "0,1"),
    ("Batch norm", "ExperimentPlanner", "3d_fullres", "nnUNetTrainerBN", "0"),
    ("Primus V3-S", "ExperimentPlanner", "3d_fullres", "nnUNet_PrimusV3S_Trainer", "0"),
]
TOLERANCE = 1e-4


def compute_logit_errors(model: Path, folds: list[str], file: Path) -> list[float]:
    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    shape = (2, 2, *predictor.configuration_manager.patch_size)
    patches = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    logits = []
    for weights in predictor.list_of_parameters:
        predictor.network.load_state_dict(weights)
        logits.append(predictor.network.eval()(torch.from_numpy(patches)).detach().numpy())
    runtime_outputs = [
        onnxruntime.InferenceSession(file).run(["logits"], {"image": patches})[0],
        openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(patches)[0],
    ]
    return [
        float(np.abs(runtime_logits - np.mean(logits, axis=0)).max()) for runtime_logits in runtime_outputs
    ]


def main() -> None:
    report = Report(
        "onnx",
        "ONNX export",
        "The largest difference of the logits from those of nnU-Net's network in PyTorch, on two\n"
        f"patches of noise. The models are trained briefly on phantoms. Over {TOLERANCE:g} is an error.",
    )
    report.add_table("Logits", ["Model", f"ONNX Runtime {onnxruntime.__version__}", "OpenVINO"])
    with TemporaryDirectory() as temp_directory:
        workspace = create_workspace(Path(temp_directory))
        dataset, file = "Dataset001_Phantoms", Path(temp_directory) / "model.onnx"
        run_command(
            "nnunet_make_phantoms", Path(workspace["nnUNet_raw"]) / dataset, "--cases", 5, "--channels", 2
        )
        for name, planner, configuration, trainer, folds in MODELS:
            arguments = ("-pl", planner, "-overwrite_plans_name", planner, "-c", configuration)
            run_command("nnunet_plan_and_preprocess", "-d", 1, *arguments, **workspace)
            training_flags = ("--epochs", 1, "--iterations", 5, "--val_iterations", 1, "--seed", 0)
            run_command(
                "nnunet_train",
                1,
                configuration,
                folds,
                "-tr",
                trainer,
                "-p",
                planner,
                *training_flags,
                **workspace,
            )
            model = Path(workspace["nnUNet_results"]) / dataset / f"{trainer}__{planner}__{configuration}"
            run_command("nnunet_export_onnx", "-m", model, "-o", file)
            errors = compute_logit_errors(model, folds.split(","), file)
            report.add_row(name, *errors)
            assert max(errors) <= TOLERANCE
    report.save()
