// Aggregates a sweep's result files into tables and plots.
#include "benchmark/sweep.h"
#include "outputs/output_directory.h"
#include "report/chart.h"
#include "report/table.h"

namespace nnunet {
namespace {

struct SweepResult {
  Json json;
  std::string series;  // task, dimensions, mode, precision and device: constant along a curve
  int batch_size = get_json_field<int>(json, "batch"), device_count = get_json_field<int>(json, "devices"),
      node_count = get_json_field<int>(json, "nodes");
  double images_per_second = get_json_field<double>(json, "images_per_second", NAN);
};

std::vector<SweepResult> read_sweep_results(const fs::path& directory) {
  std::vector<SweepResult> results;
  for (const std::string& name : list_directory(directory)) {
    const Json json = read_json(directory / name);
    with_error_context((directory / name).string(), [&] {
      const auto get_string = [&](const char* key) { return get_json_field<std::string>(json, key); };
      results.push_back(
          {json, fmt::format("{} {}d {} {}, {}", get_string("task"), get_json_field<int>(json, "dimensions"),
                             get_string("mode"), get_string("precision"), get_string("device"))});
    });
  }
  std::ranges::sort(results, {}, [](const SweepResult& result) {
    return std::tie(result.series, result.device_count, result.node_count, result.batch_size);
  });
  return results;
}

// Returns the throughput under linear scaling from the result with the fewest devices in the same series and
// with the same batch size. NaN if no result has fewer devices than `result`.
double compute_ideal_throughput(std::span<const SweepResult> results, const SweepResult& result) {
  const auto baseline = std::ranges::find_if(results, [&](const SweepResult& candidate) {
    return candidate.series == result.series && candidate.batch_size == result.batch_size;
  });
  return baseline->device_count < result.device_count
             ? baseline->images_per_second * result.device_count / baseline->device_count
             : NAN;
}

Table make_sweep_table(std::span<const SweepResult> results) {
  Table table{{"Task", "Device", "Mode", "Dimensions", "Precision", "Nodes", "Devices", "Batch per device",
               "Images/s", "Variation, %", "Of the ideal, %", "Mean, ms", "90%", "95%", "99%"}};
  const auto format_value = [](double value) {
    return std::isnan(value) ? "" : fmt::format("{:.4g}", value);
  };
  for (const SweepResult& result : results) {
    auto& row = table.rows.emplace_back();
    for (const char* key : {"task", "device", "mode", "dimensions", "precision", "nodes", "devices", "batch"})
      row.push_back(result.json[key].is_string() ? result.json[key].get<std::string>()
                                                 : result.json[key].dump());
    row.push_back(std::isnan(result.images_per_second) ? "out of memory"
                                                       : format_value(result.images_per_second));
    for (const char* key : {"variation", "of_ideal"})
      row.push_back(format_value(100 * get_json_field<double>(result.json, key, NAN)));
    for (const char* key : {"mean_ms", "p90_ms", "p95_ms", "p99_ms"})
      row.push_back(format_value(get_json_field<double>(result.json, key, NAN)));
  }
  return table;
}

void add_point(Chart& chart, const std::string& name, double x, double y) {
  auto curve = std::ranges::find(chart.curves, name, &Curve::name);
  if (curve == chart.curves.end()) curve = chart.curves.insert(curve, {name});
  curve->x_values.push_back(x);
  curve->values.push_back(y);
}

void write_sweep_plots(const fs::path& directory, std::span<const SweepResult> results) {
  std::map<std::string, Chart> charts;
  // Per series, the largest batch size that was measured on several device counts.
  std::map<std::string, int> scaling_batch_sizes;
  for (const SweepResult& result : results) {
    if (!std::isnan(result.images_per_second + compute_ideal_throughput(results, result)))
      scaling_batch_sizes[result.series] = std::max(scaling_batch_sizes[result.series], result.batch_size);
  }
  for (const SweepResult& result : results) {
    const auto get_chart = [&](const char* file_prefix, const char* title, const char* x_label,
                               bool is_log_x) -> Chart& {
      const std::string name =
          fmt::format("{}_{}_{}d.svg", file_prefix, result.json["mode"] == "train" ? "train" : "predict",
                      get_json_field<int>(result.json, "dimensions"));
      return charts.try_emplace(name, Chart{title, x_label, {}, true, is_log_x}).first->second;
    };
    const std::string name = fmt::format("{} x {}", result.series, result.device_count);
    add_point(get_chart("throughput", "Images per second", "batch per device", true), name, result.batch_size,
              result.images_per_second);
    add_point(get_chart("latency", "Mean latency, ms", "batch per device", true), name, result.batch_size,
              get_json_field<double>(result.json, "mean_ms", NAN));
    if (scaling_batch_sizes[result.series] != result.batch_size) continue;
    Chart& scaling_chart = get_chart("scaling", "Images per second", "devices", false);
    const double ideal_throughput = compute_ideal_throughput(results, result);
    add_point(scaling_chart, fmt::format("{}, batch {}", result.series, result.batch_size),
              result.device_count, result.images_per_second);
    add_point(scaling_chart, "ideal for " + result.series, result.device_count,
              std::isnan(ideal_throughput) ? result.images_per_second : ideal_throughput);
  }
  for (const auto& [name, chart] : charts) write_file(directory / name, chart.to_svg());
}

// Sweeps on other devices may share `output_directory`, so wait up to 60 seconds for its lock.
std::unique_ptr<OutputDirectory> open_sweep_output(const fs::path& output_directory, bool overwrite) {
  check_directory_name(output_directory);
  auto locked_directory = std::make_unique<OutputDirectory>(
      output_directory, OutputPolicy{"sweep", overwrite}, LockScope{.timeout_seconds = 60});
  // Version 0.1.0 wrote no output record, so a sweep.json beside results/ is taken as proof that the tables
  // and plots are a sweep's output.
  if (fs::is_directory(output_directory / "results") && fs::exists(output_directory / "sweep.json") &&
      !locked_directory->get_record().has_history("sweep.json")) {
    for (const std::string& name : list_directory(output_directory)) {
      const std::string_view stem = std::string_view(name).substr(0, name.find_first_of("._"));
      if (stem == "sweep" ||
          (name.ends_with("d.svg") && (stem == "throughput" || stem == "latency" || stem == "scaling")))
        locked_directory->get_record().import_legacy_entry(
            {.file = name, .producer = "sweep", .item = name},
            fs::last_write_time(output_directory / "sweep.json"));
    }
  }
  locked_directory->check_writable(std::vector<std::string>{"sweep.md", "sweep.csv", "sweep.json"});
  return locked_directory;
}

}  // namespace

void check_sweep_output(const fs::path& output_directory, bool overwrite) {
  open_sweep_output(output_directory, overwrite);
}

void summarize_sweeps(const Context& context, const fs::path& output_directory,
                      std::span<const fs::path> merge_directories, bool overwrite) {
  const std::unique_ptr<OutputDirectory> locked_directory = open_sweep_output(output_directory, overwrite);
  for (const fs::path& merge_directory : merge_directories) {
    read_sweep_results(merge_directory / "results");
    for (const std::string& name : list_directory(merge_directory / "results")) {
      if (!fs::exists(output_directory / "results" / name))
        copy_file_atomically(merge_directory / "results" / name, output_directory / "results" / name);
    }
  }
  std::vector<SweepResult> results = read_sweep_results(output_directory / "results");
  Json results_json = Json::array();
  for (SweepResult& result : results) {
    result.json["of_ideal"] = result.images_per_second / compute_ideal_throughput(results, result);
    results_json.push_back(result.json);
  }
  const Table table = make_sweep_table(results);
  locked_directory->write("", [&](const fs::path& staging_directory) {
    write_file(staging_directory / "sweep.md", table.to_markdown());
    write_file(staging_directory / "sweep.csv", table.to_csv());
    write_file(staging_directory / "sweep.json", results_json.dump(2) + "\n");
    write_sweep_plots(staging_directory, results);
  });
  context.log("Wrote the tables and plots of {} results to {}", results.size(), output_directory.string());
}

}  // namespace nnunet
