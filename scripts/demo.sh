#!/usr/bin/env bash
# Plans, trains, predicts and evaluates in a new temporary directory, on phantoms or on the dataset directory $1.
# Further arguments are passed to nnunet_train.
set -euo pipefail
PATH=$(cd "$(dirname "$0")/.." && pwd)/build/bin:$PATH
work_directory=$(mktemp -d -t nnunet-demo-XXXXXX)
export nnUNet_raw=$work_directory/raw nnUNet_preprocessed=$work_directory/preprocessed nnUNet_results=$work_directory/results
dataset=$nnUNet_raw/Dataset999_Demo
mkdir -p "$nnUNet_raw"

run_step() {
  printf '\n$ %s\n' "$*"
  "$@"
}

training_flags=(--epochs 1)
if (($# == 0)); then
  run_step nnunet_make_phantoms "$dataset"
  training_flags=(--epochs 3 --iterations 40 --val_iterations 5 --seed 0)
elif [[ ! -f $1/dataset.json ]]; then
  echo "$1 is not a dataset: $1/dataset.json does not exist" >&2
  exit 1
elif compgen -G "$1/imagesTr/*_0000.*" >/dev/null || [[ ! -d $1/imagesTr ]]; then
  ln -s "$(realpath "$1")" "$dataset"
else
  run_step nnunet_convert_MSD_dataset -i "$1" -overwrite_id 999
  dataset=$(echo "$nnUNet_raw"/Dataset999_*)
fi

run_step nnunet_plan_and_preprocess -d 999 --no_pp
preprocessed_directory=$nnUNet_preprocessed/${dataset##*/}
configuration=2d
if grep -q '"3d_fullres"' "$preprocessed_directory/nnUNetPlans.json"; then configuration=3d_fullres; fi
run_step nnunet_preprocess -d 999 -c "$configuration"
run_step nnunet_train "$configuration" 999 0 "${training_flags[@]}" "${@:2}"

if [[ -d $dataset/imagesTs ]]; then
  run_step nnunet_predict -i "$dataset/imagesTs" -o "$work_directory/predictions" -d 999 -c "$configuration" -f 0
fi
if [[ -d $dataset/imagesTs && -d $dataset/labelsTs ]]; then
  run_step nnunet_evaluate_folder "$dataset/labelsTs" "$work_directory/predictions"
else
  run_step nnunet_evaluate_folder "$preprocessed_directory/gt_segmentations" "$nnUNet_results"/*/*/fold_0/validation \
    -djfile "$preprocessed_directory/dataset.json" -pfile "$preprocessed_directory/nnUNetPlans.json" --chill -o "$work_directory/summary.json"
fi
printf '\nThe model and its masks are in %s\n' "$work_directory"
