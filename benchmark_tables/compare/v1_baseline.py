"""Plans, briefly trains and predicts one task with nnU-Net v1, which reads its directories on import."""

import itertools
import pickle
import sys
from pathlib import Path

import torch
from nnunet.inference.predict import predict_from_folder
from nnunet.run.default_configuration import get_default_configuration

STEP_COUNT = 40


def main() -> None:
    task, configuration, image_directory, output_directory, *folds = sys.argv[1:]
    plans_file, model_directory, data_directory, batch_dice, stage, trainer_class = get_default_configuration(
        configuration, task, "nnUNetTrainerV2"
    )
    # A narrow network, so that a CPU can train it.
    plans = pickle.loads(Path(plans_file).read_bytes())
    plans["base_num_features"] = 8
    plans["plans_per_stage"][stage]["batch_size"] = 2 if configuration != "2d" else 8
    Path(plans_file).write_bytes(pickle.dumps(plans))
    for fold in folds:
        torch.manual_seed(int(fold))
        trainer = trainer_class(
            plans_file, int(fold), model_directory, data_directory, batch_dice, stage, True, False, False
        )
        trainer.initialize()
        trainer.save_debug_information()
        # Adam, a few repeated batches and a low weight for the background give foreground soonest.
        trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), 0.02)
        trainer.loss = lambda outputs, targets: torch.nn.functional.cross_entropy(
            outputs[0], targets[0][:, 0].long(), torch.tensor([0.05, 1, 1])
        )
        batches = itertools.cycle([next(trainer.val_gen) for _ in range(5)])
        for _ in range(STEP_COUNT):
            trainer.run_iteration(batches)
        trainer.save_checkpoint(str(Path(trainer.output_folder) / "model_final_checkpoint.model"))
        for loader in (trainer.tr_gen, trainer.val_gen):
            loader._finish()
    (Path(model_directory) / "postprocessing.json").write_text(
        '{"for_which_classes": [1], "min_valid_object_sizes": "None"}'
    )
    predict_from_folder(
        model_directory,
        image_directory,
        output_directory,
        None,
        False,
        1,
        1,
        None,
        0,
        1,
        True,
        mixed_precision=False,
    )


if __name__ == "__main__":
    main()
