#include "benchmark/standard.h"

#include "backends/self_test.h"
#include "base/text.h"
#include "benchmark/task.h"
#include "outputs/output_directory.h"
#include "report/table.h"
#include "training/summary.h"

namespace nnunet {
namespace {

// The valid run names, in the order of the values in a task's "published" arrays.
const std::vector<std::string> kRunNames = StandardBenchmarkOptions().run_names;

// Returns the fastest epoch's times, extrapolated to a full-length epoch, or nullopt if the run does not fit
// in memory.
std::optional<EpochTimes> time_epochs(const Context& context, const ModelDescription& model,
                                      const FoldCases* cases, Index batch_factor,
                                      const StandardBenchmarkOptions& options) {
  const Recipe full_recipe = Recipe::load("nnUNetTrainerBenchmark_5epochs");
  Recipe recipe = full_recipe;
  recipe.batch_size = batch_factor * model.configuration.batch_size;
  if (options.step_count)
    std::tie(recipe.epochs, recipe.iterations, recipe.val_iterations) =
        std::tuple(options.engine.uses_gpu() ? 3 : 1, *options.step_count, (*options.step_count + 4) / 5);
  const TrainingConfig training_config = make_training_config(model, recipe, *context.communicator);
  std::unique_ptr<TrainingSession> session;
  Index required_bytes = 0;
  if (!fits_in_memory(context, [&] {
        session = make_training_session(options.engine, training_config,
                                        {make_benchmark_weights(training_config.network)});
        return required_bytes = session->get_memory_bytes() +
                                2 * estimate_loader_bytes(
                                        make_validation_batch_config(model, recipe, *context.communicator),
                                        context.thread_count);
      }))
    return std::nullopt;
  session->reserve_memory();
  const DataLoaders data_loaders(
      context, model, recipe, cases,
      {options.engine.get_device(), context.thread_count, (context.memory_budget_bytes - required_bytes) / 2,
       select_mirror_axes({}, model, recipe)});
  std::optional<EpochTimes> fastest_epoch;
  const auto update_fastest_epoch = [&](const EpochReport& report) {
    EpochTimes times = report.times;
    times.total_seconds =
        times.training_seconds * full_recipe.iterations / recipe.iterations +
        (times.total_seconds - times.training_seconds) * full_recipe.val_iterations / recipe.val_iterations;
    times.data_wait_seconds = report.times.get_data_wait_fraction() * times.total_seconds;
    if (!fastest_epoch || times.total_seconds < fastest_epoch->total_seconds) fastest_epoch = times;
  };
  TrainingPosition position;
  run_training_loop(context, recipe, data_loaders.get_training_data(), *session, position,
                    std::array{TrainingObserver{.on_epoch_end = update_fastest_epoch}});
  return fastest_epoch;
}

Json run_entry(const Context& context, const Workspace& workspace, const BenchmarkTask& task,
               const std::string& run_name, const StandardBenchmarkOptions& options) {
  const std::string configuration = run_name == "2d" ? "2d" : "3d_fullres";
  const auto real_data_directory =
      run_name == "dummy" ? std::nullopt : task.find_real_dataset(workspace, configuration);
  const ModelDescription model = real_data_directory ? read_preprocessed_model_description(
                                                           context, *real_data_directory, {configuration})
                                                     : task.plan_model(configuration);
  const ScratchDirectory scratch_directory(fs::temp_directory_path());
  std::optional<FoldCases> cases;
  if (run_name != "dummy")
    cases = real_data_directory ? FoldCases::select_cases(context, *real_data_directory, model,
                                                          Recipe::load("nnUNetTrainer"), "0")
                                : write_phantom_cases(scratch_directory.get_path(), model);
  const auto times =
      time_epochs(context, model, cases ? &*cases : nullptr, run_name == "large" ? 3 : 1, options);
  Json entry{{"task", task.name},
             {"run", run_name},
             {"data", !cases                ? "noise"
                      : real_data_directory ? "real"
                                            : "phantoms"},
             {"extrapolated", options.step_count.has_value()},
             {"seconds_per_epoch", nullptr},
             {"published", Json::object()}};
  const std::size_t run_index = std::ranges::find(kRunNames, run_name) - kRunNames.begin();
  for (const auto& [machine, seconds] : task.settings["published"].items())
    entry["published"][machine] =
        seconds.is_array() && run_index < seconds.size() ? seconds[run_index] : Json();
  if (!times) return entry;
  const BottleneckDiagnosis diagnosis = diagnose_bottleneck(*times);
  entry.update({{"seconds_per_epoch", times->total_seconds},
                {"data_wait_share", times->get_data_wait_fraction()},
                {"bottleneck", diagnosis.bottleneck},
                {"advice", diagnosis.advice}});
  return entry;
}

Table make_results_table(const Json& entries) {
  Table table{{"Task", "Run", "Data", "Seconds per epoch", "How", "Waiting for data", "Bottleneck"}};
  Json machines = Json::object();
  for (const Json& entry : entries) machines.update(entry["published"]);
  for (const std::string& machine : list_json_keys(machines))
    table.column_names.push_back("v1 on " + machine);
  for (const Json& entry : entries) {
    auto& row = table.rows.emplace_back(
        std::vector<std::string>{entry["task"], entry["run"], entry["data"], "out of memory", "", "", ""});
    if (!entry["seconds_per_epoch"].is_null()) {
      row[3] = fmt::format("{:.2f}", entry["seconds_per_epoch"].get<double>());
      row[4] = entry["extrapolated"] ? "extrapolated" : "fastest of 5";
      row[5] = fmt::format("{:.1f}%", 100 * entry["data_wait_share"].get<double>());
      row[6] = entry["bottleneck"];
    }
    for (const std::string& machine : list_json_keys(machines)) {
      const Json& published_seconds = entry["published"];
      row.push_back(!published_seconds.contains(machine)   ? ""
                    : published_seconds[machine].is_null() ? "does not fit"
                                                           : published_seconds[machine].dump());
    }
  }
  return table;
}

std::string format_markdown_report(const std::string& machine, const Json& entries) {
  std::map<std::string, std::string> advice_by_bottleneck;
  for (const Json& entry : entries) {
    if (entry.contains("advice")) advice_by_bottleneck[entry["bottleneck"]] = entry["advice"];
  }
  std::string text = fmt::format("On {}:\n\n{}", machine, make_results_table(entries).to_markdown());
  for (const auto& [bottleneck, advice_text] : advice_by_bottleneck)
    text += fmt::format("\nWhere the bottleneck is the {}, {}.\n", bottleneck, advice_text);
  return text;
}

}  // namespace

void run_standard_benchmark(const Context& context, const Workspace& workspace,
                            StandardBenchmarkOptions options) {
  require(options.step_count.value_or(1) >= 1, "`steps` must be at least 1, got {}",
          options.step_count.value_or(1));
  for (const std::string& run_name : options.run_names)
    require(std::ranges::contains(kRunNames, run_name), "unknown benchmark run {:?}; {}", run_name,
            format_suggestion(run_name, kRunNames));
  const std::vector<BenchmarkTask> tasks(options.tasks.begin(), options.tasks.end());
  std::optional<OutputDirectory> output;
  if (!options.output_directory.empty() && context.communicator->is_root()) {
    check_directory_name(options.output_directory);
    output.emplace(options.output_directory, OutputPolicy{"benchmark", options.overwrite});
    output->check_writable(std::vector<std::string>{"benchmark.md", "benchmark.csv", "benchmark.json"});
  }
  options.engine = choose_device(context, options.engine, true);
  const std::string machine =
      fmt::format("{} x {}, precision {}", context.communicator->rank_count,
                  get_device_description(context, options.engine), options.engine.precision);
  Json entries = Json::array();
  for (const BenchmarkTask& task : tasks) {
    for (const std::string& run_name : options.run_names) {
      context.log("Timing {} {}", task.name, run_name);
      entries.push_back(run_entry(context, workspace, task, run_name, options));
      if (!output) continue;
      output->write("", [&](const fs::path& staging_directory) {
        write_file(staging_directory / "benchmark.md", format_markdown_report(machine, entries));
        write_file(staging_directory / "benchmark.csv", make_results_table(entries).to_csv());
        write_json(staging_directory / "benchmark.json", {{"machine", machine}, {"entries", entries}});
      });
    }
  }
  context.log("\n{}", format_markdown_report(machine, entries));
}

}  // namespace nnunet
