#!/bin/bash
#SBATCH --job-name=nnunet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@120
# One fold on all GPUs, with two patches per GPU.
# Two minutes before the time limit, SIGUSR1 makes the ranks save a checkpoint and exit with status 75. Resubmit to resume.
data=${1:?usage: sbatch THIS_FILE FOLDER_WITH_nnUNet_preprocessed DATASET}
export nnUNet_raw=$data/nnUNet_raw nnUNet_preprocessed=$data/nnUNet_preprocessed nnUNet_results=$data/nnUNet_results
srun --mpi=pmix --container-image=./nnunet.sqsh --container-mounts="$data:$data" \
  nnunet_train 3d_fullres "$2" 0 --c --set batch_size=$((2 * SLURM_NTASKS))
