"""Prints the CPU time in seconds that nnU-Net takes to augment one batch."""

import os
import sys
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args


def main() -> None:
    dataset, configuration, budget_seconds = sys.argv[1:]
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.set_num_threads(1)
    trainer = get_trainer_from_args(dataset, configuration, "all", device=torch.device("cpu"))
    trainer._set_batch_size_and_oversample()
    loader, _ = trainer.get_dataloaders()
    start_time, batch_count = time.process_time(), 0
    while time.process_time() - start_time < float(budget_seconds):
        next(loader)
        batch_count += 1
    print((time.process_time() - start_time) / batch_count)


if __name__ == "__main__":
    main()
