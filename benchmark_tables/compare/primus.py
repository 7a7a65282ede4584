"""Checks Primus V3-S's gradients against PyTorch's, and times its forward pass and training step."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import blosc2
import torch
from dynamic_network_architectures.architectures.primus import PrimusV3S
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from compare.common import DATA_DIRECTORY, THREAD_COUNT, Report, create_workspace, format_speedup, run_command
from compare.network_baseline import measure_min_seconds

CLASS_COUNT = 3
PATCH_SIZES = [(40, 56, 40), (96, 96, 96), (128, 128, 128)]
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last_3d, torch.contiguous_format]  # one per round

# One step on the whole of one case. The momentum buffer is then the gradient.
GRADIENT_RECIPE = """epochs: 1
iterations: 1
val_iterations: 1
batch_size: 1
foreground_share: 0
mirror_axes: []
augmentation: {enabled: false}
fine_tuning: {heads: true}
optimizer: {learning_rate: 0, weight_decay: 0, max_gradient_norm: 1.0e+9}
"""


def make_network(patch_size: tuple[int, ...], drop_path_rate: float = 0.2) -> Any:
    return PrimusV3S(1, CLASS_COUNT, (8, 8, 8), patch_size, drop_path_rate=drop_path_rate)


def compute_loss(network: Any, images: torch.Tensor, labels: torch.Tensor) -> Any:
    dice_options = {"batch_dice": False, "smooth": 1e-5, "do_bg": False, "ddp": False}
    return DC_and_CE_loss(dice_options, {}, dice_class=MemoryEfficientSoftDiceLoss)(network(images), labels)


def update_configuration(plans_file: Path, changes: dict[str, object]) -> None:
    plans = json.loads(plans_file.read_text())
    plans["configurations"]["3d_fullres"] |= changes
    plans_file.write_text(json.dumps(plans))


def compare_gradients(directory: Path) -> list[float]:
    """Returns the largest relative error of any parameter's gradient, for ours and PyTorch's in fp32."""
    os.environ |= create_workspace(directory)
    raw_directory, dataset = directory / "nnUNet_raw/Dataset001_Phantoms", "Dataset001_Phantoms"
    run_command("nnunet_make_phantoms", raw_directory, "--cases", 1)
    run_command("nnunet_plan_and_preprocess", "-d", 1, "-c", "3d_fullres")
    preprocessed_directory, patch_size = directory / "nnUNet_preprocessed" / dataset, (32, 48, 48)
    architecture = {"network_class_name": "PrimusV3", "arch_kwargs": {"drop_path_rate": 0}}
    update_configuration(
        preprocessed_directory / "nnUNetPlans.json",
        {"patch_size": patch_size, "architecture": architecture, "batch_dice": False},
    )
    (label_file,) = preprocessed_directory.glob("*/*_seg.b2nd")
    image_file = label_file.with_name(label_file.name.replace("_seg", ""))
    torch.manual_seed(0)
    images, labels = (
        torch.randn(1, 1, *patch_size),
        torch.randint(CLASS_COUNT, (1, 1, *patch_size), dtype=torch.int16),
    )
    for file, values in ((image_file, images), (label_file, labels)):
        blosc2.asarray(values[0].numpy(), urlpath=str(file), mode="w")

    network = make_network(patch_size, drop_path_rate=0)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim < 2:
                parameter += 0.1 * torch.randn_like(parameter)
    torch.save({"network_weights": network.state_dict()}, directory / "initial.pth")
    (directory / "gradient.yaml").write_text(GRADIENT_RECIPE)
    run_command(
        "nnunet_train",
        1,
        "3d_fullres",
        "all",
        "-tr",
        directory / "gradient.yaml",
        "-pretrained_weights",
        directory / "initial.pth",
        "-device",
        "cpu",
    )
    (checkpoint_file,) = directory.glob("nnUNet_results/*/*/fold_all/checkpoint_final.pth")
    cpp_gradients = [
        entry["momentum_buffer"] for entry in torch.load(checkpoint_file)["optimizer_state"]["state"].values()
    ]

    torch_gradients = torch.autograd.grad(compute_loss(network, images, labels), list(network.parameters()))
    network.double()
    exact_gradients = torch.autograd.grad(
        compute_loss(network, images.double(), labels), list(network.parameters())
    )
    # A bias before a norm has a gradient of 0.
    return [
        max(
            float((actual - exact).norm() / exact.norm())
            for actual, exact in zip(gradients, exact_gradients, strict=True)
            if exact.norm() > 1e-12
        )
        for gradients in (cpp_gradients, torch_gradients)
    ]


def time_torch(patch_size: tuple[int, ...], is_training: bool, memory_format: torch.memory_format) -> float:
    network = make_network(patch_size).train(is_training).to(memory_format=memory_format)
    images = torch.randn(2 if is_training else 1, 1, *patch_size).to(memory_format=memory_format)
    labels = torch.randint(CLASS_COUNT, images.shape)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss(network, images, labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()

    workload = run_step if is_training else lambda: network(images)
    with torch.inference_mode(not is_training):
        workload()
        return measure_min_seconds(workload, 2)


def main() -> None:
    torch.set_num_threads(THREAD_COUNT)
    report = Report(
        "primus",
        "Primus V3-S",
        "Seconds with random weights, in fp32: the fastest call after a warm-up. The two are timed in\n"
        f"{len(MEMORY_FORMATS)} alternating rounds, and PyTorch's better memory format counts.\n"
        "A training step has 2 patches.",
    )
    with TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        for name in ("nnUNetPlans.json", "dataset.json"):
            (directory / name).write_bytes((DATA_DIRECTORY / "planner/msd04_hippocampus" / name).read_bytes())
        report.add_table("Speed", ["Work", "Patch", "Ours", "PyTorch", "Ratio"])
        for patch_size, is_training in [*((size, False) for size in PATCH_SIZES), (PATCH_SIZES[0], True)]:
            update_configuration(directory / "nnUNetPlans.json", {"patch_size": patch_size})
            flags = ("--train", "--batch", 2) if is_training else ("--batch", 1)
            cpp_seconds, torch_seconds = [], []
            for memory_format in MEMORY_FORMATS:
                cpp_seconds.append(
                    run_command(
                        "bench_network", directory, "-tr", "nnUNet_PrimusV3S_Trainer", "--seconds", 2, *flags
                    ).parse_last_number()
                )
                torch_seconds.append(time_torch(patch_size, is_training, memory_format))
            report.add_row(
                "Training step" if is_training else "Forward pass",
                "x".join(map(str, patch_size)),
                min(cpp_seconds),
                min(torch_seconds),
                format_speedup(min(torch_seconds), min(cpp_seconds)),
            )
        cpp_error, torch_error = compare_gradients(directory)
    report.add_text(
        f"\nAgainst PyTorch in fp64, the largest relative error of any parameter's "
        f"gradient is {cpp_error:.0e}.\n"
        f"That of PyTorch in fp32 is {torch_error:.0e}. The patch is 32x48x48 noise, without drop path."
    )
    assert cpp_error < max(1e-4, 3 * torch_error)
    report.save()
