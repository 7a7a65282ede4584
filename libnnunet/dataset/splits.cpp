#include "dataset/splits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "base/random.h"
#include "base/text.h"
#include "formats/json.h"
#include "outputs/output_directory.h"

namespace nnunet {
namespace {

constexpr const char* kProducer = "splits";
constexpr Index kFoldCount = 5;
constexpr std::uint32_t kSeed = 12345;

// Shuffles `cases` with `seed`. Those at indices [begin, end) are for validation, and the others for
// training.
Split make_shuffled_split(const std::vector<std::string>& cases, std::uint32_t seed, Index begin, Index end) {
  const std::vector<Index> order = compute_numpy_permutation(seed, std::ssize(cases));
  const std::set<Index> validation_indices(order.begin() + begin, order.begin() + end);
  Split split;
  for (Index i = 0; i < std::ssize(cases); ++i)
    (validation_indices.contains(i) ? split.validation : split.train).push_back(cases[i]);
  return split;
}

std::set<std::string> collect_case_names(std::span<const Split> splits) {
  std::set<std::string> names;
  for (const Split& split : splits) {
    names.insert_range(split.train);
    names.insert_range(split.validation);
  }
  return names;
}

// True if `splits` were generated and not edited since. Version 0.1.0 and nnU-Net write no output record, so
// their files are recognised by regenerating the splits and comparing.
bool is_generated(const OutputRecord& record, const std::string& file_name, std::span<const Split> splits,
                  const SplitGenerator& generator) {
  if (record.has_history(file_name))
    return record.find_entry(file_name).value_or(OutputEntry()).producer == kProducer;
  const std::vector<std::string> names(std::from_range, collect_case_names(splits));
  try {
    return std::ranges::equal(generator(names, {}), splits);
  } catch (const Error&) {
    return false;
  }
}

void check_against_cases(const Context& context, const std::vector<Split>& splits,
                         const std::vector<std::string>& cases) {
  const std::set<std::string> split_cases = collect_case_names(splits);
  std::vector<std::string> unknown_cases, unused_cases;
  std::ranges::set_difference(split_cases, cases, std::back_inserter(unknown_cases));
  std::ranges::set_difference(cases, split_cases, std::back_inserter(unused_cases));
  fail_if_any(
      unknown_cases,
      "the splits list cases that are not preprocessed; correct the file, or delete it to get new splits");
  if (!unused_cases.empty())
    context.log("Warning: no split holds these {} cases: {}", unused_cases.size(),
                fmt::join(unused_cases, ", "));
}

}  // namespace

std::vector<Split> make_five_fold_splits(std::vector<std::string> cases) {
  const Index case_count = std::ssize(cases);
  require(case_count >= kFoldCount,
          "five folds need at least 5 cases, but there are {}; train fold \"all\" instead", case_count);
  std::ranges::sort(cases);
  const auto get_fold_start = [&](Index fold) {
    return fold * (case_count / kFoldCount) + std::min(fold, case_count % kFoldCount);
  };
  std::vector<Split> splits;
  splits.reserve(kFoldCount);
  for (Index fold = 0; fold < kFoldCount; ++fold)
    splits.push_back(make_shuffled_split(cases, kSeed, get_fold_start(fold), get_fold_start(fold + 1)));
  return splits;
}

std::vector<Split> read_splits(const fs::path& file) {
  const Json json = read_json(file);
  require(json.is_array(), "{}: expected a list of splits, not a JSON {}", file.string(), json.type_name());
  std::vector<Split> splits;
  for (const Json& entry : json) {
    with_error_context(fmt::format("{}: split {}", file.string(), splits.size()), [&] {
      splits.push_back({get_json_field<std::vector<std::string>>(entry, "train"),
                        get_json_field<std::vector<std::string>>(entry, "val")});
      require(!splits.back().train.empty() && !splits.back().validation.empty(),
              "\"train\" has {} cases and \"val\" has {}; neither may be empty", splits.back().train.size(),
              splits.back().validation.size());
    });
  }
  return splits;
}

void write_splits(const fs::path& file, std::span<const Split> splits) {
  Json json = Json::array();
  for (const Split& split : splits) json.push_back({{"train", split.train}, {"val", split.validation}});
  write_json(file, json);
}

std::string parse_fold_name(const std::string& fold) {
  if (fold == "all") return fold;
  const int fold_index = parse_integer(fold).value_or(-1);
  require(fold_index >= 0, "invalid fold {:?}; expected a non-negative integer or \"all\"", fold);
  return std::to_string(fold_index);
}

std::vector<std::string> parse_fold_list(const std::string& fold_list) {
  std::vector<std::string> fold_names;
  std::istringstream stream(fold_list);
  for (std::string token; std::getline(stream, token, ',');) {
    const auto dash_offset = token.find('-');
    const auto first_fold = parse_integer(token.substr(0, dash_offset)),
               last_fold = parse_integer(token.substr(dash_offset + 1));
    if (dash_offset == std::string::npos || !first_fold || !last_fold || *last_fold < *first_fold ||
        *last_fold > 1000) {
      fold_names.push_back(parse_fold_name(token));
      continue;
    }
    for (int fold = *first_fold; fold <= *last_fold; ++fold) fold_names.push_back(std::to_string(fold));
  }
  require(!fold_names.empty() && std::set(fold_names.begin(), fold_names.end()).size() == fold_names.size(),
          "invalid fold list {:?}; expected at least one fold and no duplicates", fold_list);
  return fold_names;
}

std::vector<Split> generate_five_fold_splits(const std::vector<std::string>& cases,
                                             std::span<const Split> existing_splits) {
  if (existing_splits.empty()) return make_five_fold_splits(cases);
  std::set<std::string> unassigned_cases(std::from_range, cases);
  std::vector<Split> splits(existing_splits.size());
  for (std::size_t fold = 0; fold < splits.size(); ++fold) {
    for (const std::string& name : existing_splits[fold].validation) {
      if (unassigned_cases.erase(name) > 0) splits[fold].validation.push_back(name);
    }
  }
  const std::vector<std::string> new_cases(std::from_range, unassigned_cases);
  for (const Index index : compute_numpy_permutation(kSeed, std::ssize(new_cases))) {
    std::ranges::min_element(splits, {}, [](const Split& split) {
      return split.validation.size();
    })->validation.push_back(new_cases[index]);
  }
  for (Split& split : splits) {
    std::ranges::sort(split.validation);
    std::ranges::set_difference(cases, split.validation, std::back_inserter(split.train));
  }
  return splits;
}

void update_generated_splits(const Context& context, const fs::path& file, std::vector<std::string> cases,
                             const SplitGenerator& generator) {
  std::ranges::sort(cases);
  const auto read_existing_splits = [&] {
    return fs::exists(file) ? read_splits(file) : std::vector<Split>();
  };
  const auto is_complete = [&](std::span<const Split> splits) {
    return std::ranges::equal(collect_case_names(splits), cases);
  };
  if (is_complete(read_existing_splits())) return;

  // The lock serialises folds that start concurrently, so the file is read again while it is held.
  const std::string name = file.filename();
  OutputDirectory directory(file.parent_path(), {.producer = kProducer, .overwrite = true},
                            {.resource = name, .timeout_seconds = 60});
  const std::vector<Split> existing_splits = read_existing_splits();
  if (is_complete(existing_splits) ||
      (fs::exists(file) && !is_generated(directory.get_record(), name, existing_splits, generator)))
    return;
  const std::vector<Split> splits = generator(cases, existing_splits);
  require(std::ranges::none_of(
              splits, [](const Split& split) { return split.validation.empty() || split.train.empty(); }),
          "{}: with the current {} cases, a fold would have no training or no validation case; delete the "
          "file to get new splits",
          file.string(), cases.size());
  directory.write(name,
                  [&](const fs::path& staging_directory) { write_splits(staging_directory / name, splits); });
  if (!existing_splits.empty())
    context.log("{} now covers {} cases instead of {}; no case changed its fold", file.string(), cases.size(),
                collect_case_names(existing_splits).size());
}

Split get_fold_split(const Context& context, const fs::path& file, std::vector<std::string> cases,
                     const std::string& fold) {
  std::ranges::sort(cases);
  if (parse_fold_name(fold) == "all") return {cases, cases};
  const std::vector<Split> splits = read_splits(file);
  with_error_context(file.string(), [&] { check_against_cases(context, splits, cases); });
  const int fold_index = std::stoi(fold);
  if (fold_index >= std::ssize(splits)) {
    context.log("{} has only {} splits, so fold {} is a seeded 80:20 split", file.string(), splits.size(),
                fold);
    require(cases.size() > 1, "fold {} needs at least 2 cases, not {}; train fold \"all\" instead", fold,
            cases.size());
    return make_shuffled_split(cases, kSeed + fold_index, std::ssize(cases) * 4 / 5, std::ssize(cases));
  }
  const std::set<std::string> training_names(splits[fold_index].train.begin(),
                                             splits[fold_index].train.end());
  if (std::ranges::any_of(splits[fold_index].validation,
                          [&](const std::string& name) { return training_names.contains(name); })) {
    context.log("Warning: fold {} of {} validates on cases that it trains on", fold, file.string());
  }
  return splits[fold_index];
}

}  // namespace nnunet
