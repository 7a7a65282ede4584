#include "benchmark/task.h"

#include <fmt/ranges.h>

#include "dataset/phantom.h"
#include "planning/planner.h"
#include "planning/presets.h"
#include "runtime/parallel.h"

namespace nnunet {

BenchmarkTask::BenchmarkTask(const std::string& name_or_file)
    : name(get_canonical_preset_name(name_or_file)),
      settings{{"dataset", nullptr},
               {"channels", 1},
               {"labels", 2},
               {"cases", 100},
               {"shape", nullptr},
               {"spacing", {1, 1, 1}},
               {"planner", "ExperimentPlanner"},
               {"published", Json::object()}} {
  const Json preset_settings = read_preset("benchmarks", name_or_file);
  with_error_context(name_or_file, [&] { merge_settings(settings, preset_settings); });
}

ModelDescription BenchmarkTask::plan_model(const std::string& configuration) const {
  return with_error_context(name, [&]() -> ModelDescription {
    const auto channel_count = get_json_field<Index>(settings, "channels"),
               label_count = get_json_field<Index>(settings, "labels");
    require(channel_count >= 1 && channel_count <= 1024 && label_count >= 2 && label_count <= 1024,
            "the task has {} channels and {} labels; expected 1 to 1024 channels and 2 to 1024 labels",
            channel_count, label_count);
    DatasetDescription dataset = make_synthetic_dataset(channel_count, static_cast<int>(label_count));
    dataset.json["numTraining"] = get_json_field<int>(settings, "cases");
    const Fingerprint fingerprint{{get_json_field<Spacing>(settings, "spacing")},
                                  {get_json_field<Shape>(settings, "shape")},
                                  std::vector<IntensityStatistics>(channel_count)};
    require(std::ranges::min(fingerprint.spacings[0]) > 0 &&
                std::ranges::min(fingerprint.shapes_after_crop[0]) > 0,
            "shape {} and spacing {} must be positive on every axis", fingerprint.shapes_after_crop[0],
            fingerprint.spacings[0]);
    const Plans plans(
        make_plans(name, dataset, fingerprint, {get_json_field<std::string>(settings, "planner")}), name);
    return {plans, dataset, plans.get_configuration(configuration)};
  });
}

std::optional<fs::path> BenchmarkTask::find_real_dataset(const Workspace& workspace,
                                                         const std::string& configuration) const {
  for (const std::string& dataset : workspace.find_datasets_by_id(get_json_field(settings, "dataset", -1))) {
    if (dataset.ends_with("_" + name) &&
        fs::is_directory(workspace.preprocessed_directory / dataset / ("nnUNetPlans_" + configuration)))
      return workspace.preprocessed_directory / dataset;
  }
  return std::nullopt;
}

FoldCases write_phantom_cases(const fs::path& directory, const ModelDescription& model) {
  const Shape& patch_size = model.configuration.patch_size;
  const PhantomOptions options{
      .shape = {std::max<Index>(8, patch_size[0] * 5 / 4), patch_size[1] * 5 / 4, patch_size[2] * 5 / 4},
      .channel_count = static_cast<int>(model.dataset.get_channel_count())};
  const std::vector<std::string> case_names{"a", "b", "c", "d"};
  FoldCases cases{.store = CaseStore(directory), .split = {case_names, case_names}};
  parallel_for(std::ssize(case_names), [&](Index i) {
    auto [scan, mask] = make_phantom(options, static_cast<int>(i));
    for (Label& label : mask.values)
      label = std::min(label, static_cast<Label>(model.dataset.labels.label_count - 1));
    for (float& value : scan.image.values) value = value / 50 - 1;
    cases.store.write_case(case_names[i], crop_case(std::move(scan), std::move(mask), {}), {},
                           model.dataset.labels, {});
  });
  return cases;
}

Buffer<float> make_benchmark_weights(const Graph& network) {
  Buffer<float> weights = network.make_initial_weights(0);
  for (const Node& node : network.nodes) {
    if (node.type == OpType::instance_norm || node.type == OpType::batch_norm)
      std::fill_n(&weights[network.parameters[node.weight].offset], node.channel_count, 1);
  }
  return weights;
}

bool fits_in_memory(const Context& context, const std::function<Index()>& allocate) {
  bool is_within_budget = false;
  try {
    is_within_budget = allocate() <= context.memory_budget_bytes;
  } catch (const OutOfGpuMemory&) {
    is_within_budget = false;
  }
  return !context.communicator->all_reduce_or(!is_within_budget);
}

}  // namespace nnunet
