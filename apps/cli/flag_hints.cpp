#include "cli/flag_hints.h"

#include <absl/strings/str_replace.h>

namespace nnunet {

std::string substitute_flags(std::string_view message) {
  return absl::StrReplaceAll(message, {{"`allow_missing`", "--chill"},
                                       {"`channel_index`", "-channel_idx"},
                                       {"`checkpoint`", "-chk"},
                                       {"`device`", "-device"},
                                       {"`disable_checkpointing`", "--disable_checkpointing"},
                                       {"`disable_ensembling`", "--disable_ensembling"},
                                       {"`engine`", "--engine"},
                                       {"`folds`", "-f"},
                                       {"`gpu_memory_target`", "-gpu_memory_target"},
                                       {"`input`", "-i"},
                                       {"`memory`", "--memory"},
                                       {"`num_parts`", "-num_parts"},
                                       {"`orientation`", "--orientation"},
                                       {"`output`", "-o"},
                                       {"`overlay_intensity`", "-overlay_intensity"},
                                       {"`overwrite`", "--overwrite"},
                                       {"`overwrite_id`", "-overwrite_id"},
                                       {"`overwrite_plans_name`", "-overwrite_plans_name"},
                                       {"`part_id`", "-part_id"},
                                       {"`precision`", "--precision"},
                                       {"`pretrained_weights`", "-pretrained_weights"},
                                       {"`previous_stage_predictions`", "-prev_stage_predictions"},
                                       {"`recipe_overrides`", "--set"},
                                       {"`repeats`", "--repeats"},
                                       {"`resume`", "--c"},
                                       {"`save_probabilities`", "--save_probabilities"},
                                       {"`save_validation_probabilities`", "--npz"},
                                       {"`sha256`", "--sha256"},
                                       {"`step_size`", "-step_size"},
                                       {"`steps`", "--steps"},
                                       {"`tolerance`", "--tolerance"},
                                       {"`trust_arrays`", "--trust_arrays"},
                                       {"`trust_intensities`", "--trust_intensities"},
                                       {"`trust_spacing`", "--trust_spacing"},
                                       {"`trust_trainer`", "--trust_trainer"},
                                       {"`validate_best`", "--val_best"},
                                       {"`validate_only`", "--val"},
                                       {"`warm_up`", "--warm_up"}});
}

}  // namespace nnunet
