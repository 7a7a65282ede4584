// Options that nnunet_plan_and_preprocess shares with the commands for its three steps.
#pragma once

#include "cli/command.h"
#include "planning/planner.h"

namespace nnunet {

// Runs `step` on each of the datasets given with -d.
template <class Step>
int run_on_datasets(Command& command, int argc, char** argv, Step run_step) {
  std::vector<std::string> datasets;
  command.add_required_option("-d", datasets, "datasets, as 4, Dataset004_Name or Task004_Name");
  return command.run(argc, argv, [&](const Context& context) {
    const Workspace workspace = Workspace::from_environment(context);
    for (std::string& dataset : datasets) dataset = workspace.resolve_dataset_name(dataset);
    for (const std::string& dataset : datasets) run_step(context, workspace, dataset);
  });
}

struct FingerprintArguments {
  FingerprintOptions options;
  std::string extractor_name = "DatasetFingerprintExtractor";
  bool verify_dataset_integrity = false;

  explicit FingerprintArguments(Command& command) {
    command.add_option("-fpe", extractor_name, "fingerprint extractor; there is only the default")
        .add_option("--verify_dataset_integrity", verify_dataset_integrity,
                    "accepted; datasets are always checked")
        .add_option("--clean", options.clean, "ignore the stored fingerprint, and its choice of reader")
        .add_option("--trust_arrays", options.trust_arrays,
                    "combine a case's files even if their headers disagree");
  }

  void run(const Context& context, const Workspace& workspace, const std::string& dataset) const {
    require(extractor_name == "DatasetFingerprintExtractor", "the fingerprint extractor {} is not supported",
            extractor_name);
    extract_fingerprint(context, workspace, dataset, options);
  }
};

inline void add_planner_options(Command& command, PlannerOptions& options) {
  command.add_option("-pl", options.planner, "planner: a preset such as nnUNetPlannerResEncM, or a YAML file")
      .add_option("-gpu_memory_target", options.gpu_memory_gb,
                  "GPU memory to plan for, in GB (default: the planner's)")
      .add_option("-preprocessor_name", options.preprocessor, "preprocessor; there is only the default")
      .add_option("-overwrite_target_spacing", options.target_spacing, "spacing of 3d_fullres: three numbers")
      .add_option("-overwrite_plans_name", options.plans_name, "name of the plans (default: the planner's)")
      .add_option("--overwrite", options.overwrite,
                  "discard edits of the planned values in an existing plans file");
}

}  // namespace nnunet
