#include "inference/prediction_tables.h"

#include <map>

#include "base/text.h"
#include "formats/csv.h"
#include "formats/hash.h"
#include "image/extensions.h"

namespace nnunet {
namespace {

// Objects with one key per case need logarithmic lookup, which the order-preserving Json lacks.
using SortedJson = nlohmann::json;

constexpr std::string_view kVolumesHeader = "case,label,voxels,ml\r\n";

std::string dump_json(const SortedJson& value) {
  return value.dump(4, ' ', /*ensure_ascii=*/true, SortedJson::error_handler_t::replace) + "\n";
}

// Returns `name` as it reads back from JSON, that is, with invalid UTF-8 replaced.
std::string make_json_key(const std::string& name) { return SortedJson::parse(dump_json(name)); }

// Returns null if `file` is missing or is not a prediction table.
SortedJson read_table(const fs::path& file) {
  if (!fs::is_regular_file(file)) return nullptr;
  SortedJson table = SortedJson::parse(as_string_view(read_file(file)), nullptr, /*allow_exceptions=*/false);
  const bool is_table = table.is_object() && table.contains("checkpoints") && table["cases"].is_object();
  return is_table ? table : nullptr;
}

// Returns N if `file` is named STEM_part_N.EXTENSION.
std::optional<int> parse_part_index(const fs::path& file, const std::string& stem,
                                    std::string_view extension) {
  const std::string name = file.stem(), prefix = stem + "_part_";
  if (!name.starts_with(prefix) || file.extension() != extension) return std::nullopt;
  return parse_integer(name.substr(prefix.size()));
}

// Groups the rows of a CSV file by their first cell. Quoted cells may hold commas and line breaks.
std::map<std::string, std::string> group_rows_by_case(std::string_view text) {
  std::map<std::string, std::string> rows;
  bool is_quoted = false;
  std::size_t row_start = std::min(text.size(), kVolumesHeader.size()), key_length = 0;
  for (std::size_t i = row_start; i < text.size(); ++i) {
    is_quoted ^= text[i] == '"';
    if (!is_quoted && text[i] == ',' && key_length == 0) key_length = i - row_start;
    if (is_quoted || text[i] != '\n') continue;
    rows[make_json_key(std::string(text.substr(row_start, key_length)))] +=
        text.substr(row_start, i + 1 - row_start);
    row_start = i + 1;
    key_length = 0;
  }
  return rows;
}

struct TableContents {
  SortedJson outcomes = SortedJson::object(), provenance = SortedJson::object();  // by case
  SortedJson settings = SortedJson::object();                                     // by SHA-256
  std::map<std::string, std::string> volume_rows;                                 // by first cell

  // Cases that are already present take precedence.
  void merge_table(SortedJson table) {
    if (table.is_null()) return;
    const SortedJson table_outcomes = table["cases"], table_provenance = table["provenance"];
    if (table["earlier_settings"].is_object()) settings.update(table["earlier_settings"]);
    const SortedJson recorded_hash = table["settings_sha256"];
    for (const char* key : {"cases", "provenance", "earlier_settings", "settings_sha256"}) table.erase(key);
    const std::string hash =
        recorded_hash.is_string() ? recorded_hash.get<std::string>() : compute_sha256(dump_json(table));
    settings[hash] = table;
    for (const auto& [name, outcome] : table_outcomes.items()) {
      if (!outcomes.emplace(name, outcome).second) continue;
      if (table_provenance.contains(name)) provenance[name] = table_provenance[name];
      if (table_provenance.is_null()) provenance[name] = {{"settings_sha256", hash}};  // format 1
    }
  }

  void add_result(const CaseResult& result, const std::string& settings_sha256) {
    const std::string key = make_json_key(result.name);
    outcomes[key] = result.outcome;
    if (result.input_sha256.empty()) return;
    provenance[key] = {{"file", result.mask_file},
                       {"input_sha256", result.input_sha256},
                       {"settings_sha256", settings_sha256}};
    if (result.volume_rows) volume_rows[format_text_cell(key)] = *result.volume_rows;
  }

  // Removes the entries of masks that were deleted, or replaced by a run that was killed before it updated
  // the tables.
  void drop_outdated_cases(const OutputDirectory& directory) {
    for (auto entry = provenance.begin(); entry != provenance.end();) {
      const std::string file = entry->value("file", "");
      const auto recorded_entry = directory.get_record().find_last_entry(file);
      const std::string source =
          make_case_source(entry->value("settings_sha256", ""), entry->value("input_sha256", ""));
      if (file.empty() || (fs::exists(directory.get_path() / file) &&
                           (!recorded_entry || recorded_entry->source == source))) {
        ++entry;
        continue;
      }
      volume_rows.erase(format_text_cell(entry.key()));
      if (const SortedJson& outcome = outcomes[entry.key()]; outcome == "predicted" || outcome == "kept")
        outcomes.erase(entry.key());
      entry = provenance.erase(entry);
    }
  }

  std::string format_json(const PredictionTables& tables) const {
    SortedJson table = SortedJson::parse(tables.settings.dump(-1, ' ', true, Json::error_handler_t::replace));
    table["settings_sha256"] = tables.settings_sha256;
    table["cases"] = outcomes;
    table["provenance"] = provenance;
    for (const SortedJson& entry : provenance) {
      const std::string hash = entry.value("settings_sha256", "");
      if (hash != tables.settings_sha256 && settings.contains(hash))
        table["earlier_settings"][hash] = settings[hash];
    }
    return dump_json(table);
  }
};

void adopt_case_files(OutputDirectory& directory, const std::string& item, const std::string& mask_name,
                      fs::file_time_type record_time) {
  std::vector<std::string> files{mask_name, item + ".npz", item + ".pkl"};
  // Format 1 does not list side files, and NAME.dcm may be the user's own file. It is adopted only if it was
  // written less than a minute before the mask, or later.
  std::error_code stat_error;
  const fs::file_time_type mask_time = fs::last_write_time(directory.get_path() / mask_name, stat_error);
  if (!stat_error &&
      fs::last_write_time(directory.get_path() / (item + ".dcm"), stat_error) + std::chrono::minutes(1) >
          mask_time)
    files.push_back(item + ".dcm");
  if (get_image_extension(mask_name).starts_with(".tif")) files.push_back(item + ".json");
  if (const std::string image_directory = item + "_probabilities";
      fs::is_directory(directory.get_path() / image_directory)) {
    for (const std::string& name : list_directory(directory.get_path() / image_directory)) {
      if (name.starts_with("label_") || name.starts_with("region_"))
        files.push_back(image_directory + "/" + name);
    }
  }
  for (const std::string& file : files) {
    directory.get_record().import_legacy_entry({.file = file, .producer = kPredictProducer, .item = item},
                                               record_time);
  }
}

}  // namespace

std::string make_case_source(const std::string& settings_sha256, const std::string& input_sha256) {
  return settings_sha256 + ":" + input_sha256;
}

std::vector<std::string> PredictionTables::list_files() const {
  std::vector<std::string> files{prefix + "prediction.json"};
  if (has_volumes) files.push_back(get_volumes_name());
  if (part_count > 1 && prefix.empty()) files.push_back(fmt::format("prediction_part_{}.json", part_index));
  return files;
}

void PredictionTables::adopt_format_1_outputs(OutputDirectory& directory,
                                              const std::string& mask_name) const {
  const std::string table_stem = prefix + "prediction";
  for (const std::string& name :
       prefix.empty() ? list_directory(directory.get_path()) : std::vector{table_stem + ".json"}) {
    if (name != table_stem + ".json" && !parse_part_index(name, table_stem, ".json")) continue;
    if (directory.get_record().has_history(name)) continue;
    const SortedJson table = read_table(directory.get_path() / name);
    if (table.is_null() || table.contains("provenance")) continue;
    const fs::file_time_type record_time = fs::last_write_time(directory.get_path() / name);
    std::vector<std::string> files{
        name, prefix + "volumes" + fs::path(name).stem().string().substr(table_stem.size()) + ".csv"};
    std::string extension;
    if (prefix.empty()) {
      files.insert(files.end(), {"dataset.json", "plans.json"});
      if (fs::exists(directory.get_path() / "dataset.json"))
        extension =
            get_json_field<std::string>(read_json(directory.get_path() / "dataset.json"), "file_ending", "");
    }
    for (const std::string& file : files)
      directory.get_record().import_legacy_entry(
          {.file = file, .producer = kPredictProducer, .item = "/" + file}, record_time);
    for (const auto& [case_name, outcome] : table["cases"].items()) {
      if (outcome != "predicted" && outcome != "kept") continue;
      if (prefix.empty()) {
        adopt_case_files(directory, case_name, case_name + extension, record_time);
      } else {
        adopt_case_files(directory, prefix.substr(0, prefix.size() - 1), mask_name, record_time);
      }
    }
  }
  directory.get_record().append({});
}

void PredictionTables::merge_results(OutputDirectory& directory, std::span<const CaseResult> results) const {
  TableContents all_cases, part_cases;
  std::vector<std::string> obsolete_files;
  // Names are sorted, so the combined tables are merged before the per-part tables and take precedence.
  for (const std::string& name :
       prefix.empty() ? list_directory(directory.get_path()) : std::vector<std::string>()) {
    const std::optional<int> json_part_index = parse_part_index(name, "prediction", ".json"),
                             csv_part_index = parse_part_index(name, "volumes", ".csv");
    const bool is_json = json_part_index || name == "prediction.json",
               is_csv = csv_part_index || name == "volumes.csv";
    if (!(is_json || is_csv) || !directory.owns_file(name)) continue;
    if (is_json) all_cases.merge_table(read_table(directory.get_path() / name));
    if (is_csv)
      all_cases.volume_rows.merge(group_rows_by_case(as_string_view(read_file(directory.get_path() / name))));
    if (csv_part_index || (json_part_index && (part_count == 1 || *json_part_index >= part_count)))
      obsolete_files.push_back(name);
  }
  for (const CaseResult& result : results) {
    if (result.outcome.empty()) continue;
    all_cases.add_result(result, settings_sha256);
    part_cases.add_result(result, settings_sha256);
  }
  all_cases.drop_outdated_cases(directory);

  std::string volumes_csv(kVolumesHeader);
  for (const auto& [name, rows] : all_cases.volume_rows) volumes_csv += rows;
  for (const std::string& file : list_files()) {
    const TableContents& contents = file == prefix + "prediction.json" ? all_cases : part_cases;
    // The slash keeps the item name distinct from all case names.
    directory.write("/" + file, [&](const fs::path& staging_directory) {
      write_file(staging_directory / file,
                 file == get_volumes_name() ? volumes_csv : contents.format_json(*this));
    });
  }
  for (const std::string& file : obsolete_files) {
    if (has_volumes || file.ends_with(".json")) fs::remove(directory.get_path() / file);
  }
}

}  // namespace nnunet
