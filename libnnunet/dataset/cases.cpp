#include "dataset/cases.h"

#include <fmt/ranges.h>

#include <cstdlib>

#include "base/text.h"
#include "dataset/case_listing.h"
#include "image/dicom.h"

namespace nnunet {
namespace {

constexpr std::string_view kSlicerSuffix = ".seg";  // 3D Slicer saves labels as CASE.seg.nrrd

// Expands the environment variables $NAME and ${NAME} in `path`. Unset variables are left unexpanded.
std::string expand_environment_variables(std::string path) {
  for (std::size_t offset = 0; (offset = path.find('$', offset)) != std::string::npos; ++offset) {
    const std::size_t brace_length = path[offset + 1] == '{' ? 1 : 0, begin = offset + 1 + brace_length;
    std::size_t end = begin;
    while (std::isalnum(static_cast<unsigned char>(path[end])) != 0 || path[end] == '_') ++end;
    if (const char* value = std::getenv(path.substr(begin, end - begin).c_str())) {
      path.replace(offset, end + brace_length - offset, value);
      offset += std::string_view(value).size() - 1;
    }
  }
  return path;
}

std::vector<CaseFiles> read_listed_cases(const fs::path& directory, const Json& listing) {
  std::vector<CaseFiles> cases;
  for (const std::string& name : list_json_keys(listing)) {
    with_error_context(fmt::format("{}: case {}", (directory / "dataset.json").string(), name), [&] {
      CaseFiles& files = cases.emplace_back(CaseFiles{validate_path_component(name)});
      for (const auto& image : get_json_field<std::vector<std::string>>(listing[name], "images")) {
        files.image_files.push_back(directory / expand_environment_variables(image));
      }
      require(!files.image_files.empty(), "\"images\" is empty; expected at least one file");
      files.label_file =
          directory / expand_environment_variables(get_json_field<std::string>(listing[name], "label"));
    });
  }
  return cases;
}

// Throws if `listing` has no case, or if it has a failure and `allow_failures` is false.
void check_listing(const CaseListing& listing, const fs::path& directory, bool allow_failures) {
  if (allow_failures && !listing.cases.empty()) return;
  std::vector<std::string> problems;
  for (const CaseFailure& failure : listing.failures) problems.push_back(failure.message);
  fail_if_any(problems, directory.string());
  require(!listing.cases.empty(), "{} holds no images{}{}", directory.string(),
          listing.skipped_names.empty() ? "" : "; no supported format was recognised in ",
          join_file_names(listing.skipped_names));
}

std::vector<CaseFiles> find_cases_in_directories(const fs::path& directory, Index channel_count,
                                                 const Context* context, std::vector<std::string>& problems) {
  const fs::path image_directory = directory / "imagesTr", label_directory = directory / "labelsTr";
  auto masks =
      fs::is_directory(label_directory) ? find_masks(label_directory) : std::map<std::string, fs::path>();
  CaseListingOptions options{.channel_count = channel_count};
  std::vector<fs::path> mask_files;
  for (const auto& [name, file] : masks) {
    if (channel_count == 1) options.case_names.insert(name);
    mask_files.push_back(file);
  }
  CaseListing listing = list_cases(image_directory, options);
  if (context != nullptr) log_skipped_entries(*context, image_directory, listing.skipped_names);
  check_listing(listing, image_directory, /*allow_failures=*/false);
  const std::vector<std::string> unused_names = list_unused_entries(label_directory, mask_files);
  if (context != nullptr) log_skipped_entries(*context, label_directory, unused_names);

  for (CaseFiles& files : listing.cases) {
    auto mask = masks.extract(files.name);
    if (mask.empty() && files.name.ends_with(kSlicerSuffix))
      mask = masks.extract(fs::path(files.name).stem().string());
    if (!mask.empty()) {
      files.label_file = mask.mapped();
      continue;
    }
    const auto unsupported_name = std::ranges::find_if(
        unused_names, [&](const std::string& name) { return name.starts_with(files.name + "."); });
    problems.push_back(
        fmt::format("{} has no file in labelsTr{}", files.name,
                    unsupported_name == unused_names.end()
                        ? ""
                        : fmt::format("; {} is not in a supported format", *unsupported_name)));
  }
  for (const auto& [name, file] : masks)
    problems.push_back(fmt::format("{} has no image in imagesTr", file.string()));
  return std::move(listing.cases);
}

}  // namespace

std::string strip_image_extension(const std::string& file_name) {
  return file_name.substr(0, file_name.size() - get_image_extension(file_name).size());
}

bool is_dicom_series(const fs::path& directory) {
  const std::vector<std::string> names = list_directory(directory);
  const auto first_slice_name =
      std::ranges::find_if(names, [&](const auto& name) { return is_dicom_file(directory / name); });
  if (first_slice_name == names.end()) return false;
  for (const std::string& name : names) {
    require(get_image_extension(name).empty(),
            "{} holds both DICOM files and other images, such as {} and {}; separate them",
            directory.string(), *first_slice_name, name);
  }
  return true;
}

std::string get_path_basename(const fs::path& path) {
  return (fs::absolute(path) / "").lexically_normal().parent_path().filename().string();
}

CaseFiles make_single_case(const fs::path& image) {
  std::string name = get_image_stem(get_path_basename(image));
  if (name.ends_with("_0000")) name.resize(name.size() - 5);
  return {name, {image}};
}

std::vector<CaseFiles> find_cases(const fs::path& directory, Index channel_count) {
  CaseListing listing = list_cases(directory, {.channel_count = channel_count});
  check_listing(listing, directory, /*allow_failures=*/false);
  return std::move(listing.cases);
}

PredictionInputs find_prediction_inputs(const Context& context, const fs::path& input, Index channel_count,
                                        int dimension_count) {
  if (!fs::is_directory(input)) return {.cases = {make_single_case(input)}, .is_single_scan = true};
  std::vector<fs::path> dicom_instances;
  for (const std::string& name : list_directory(input)) {
    if (is_dicom_file(input / name)) dicom_instances.push_back(input / name);
  }
  const std::vector<fs::path> standalone_images =
      find_standalone_dicom_images(dicom_instances, dimension_count);
  if (standalone_images.empty() && !dicom_instances.empty() && is_dicom_series(input))
    return {.cases = {make_single_case(input)}, .is_single_scan = true};

  CaseListingOptions options{.channel_count = channel_count,
                             .excluded_files = {dicom_instances.begin(), dicom_instances.end()}};
  for (const fs::path& image : standalone_images) {
    options.excluded_files.erase(image);
    // Exported DICOM files are often numbered from IM_0000.
    const std::string stem = get_image_stem(image.filename().string());
    if (channel_count == 1 && !stem.ends_with("_0000")) options.case_names.insert(stem);
  }
  CaseListing listing = list_cases(input, options);
  check_listing(listing, input, /*allow_failures=*/true);
  log_skipped_entries(context, input, listing.skipped_names);
  return {std::move(listing.cases), std::move(listing.failures)};
}

void check_scan_dimensions(const ImageGeometry& image_geometry, int dimension_count, const fs::path& image) {
  const Grid& grid = image_geometry.stored_grid;
  if (dimension_count == 2) return;
  require(grid.dimension_count == 3,
          "the input is a 2D image of shape {} (z, y, x), but the model expects 3D", grid.shape);
  if (std::ranges::min(grid.shape) > 1) return;
  fail("the input is one slice of shape {} (z, y, x), but the model expects a 3D volume; {}", grid.shape,
       is_dicom_file(image) ? "`input` must be the directory that contains all files of the DICOM series"
                            : "pass the whole volume, or use a 2d configuration");
}

std::map<std::string, fs::path> find_masks(const fs::path& directory) {
  std::map<std::string, fs::path> masks;
  for (const std::string& file_name : list_directory(directory)) {
    if (get_image_extension(file_name).empty()) continue;
    std::string name = strip_image_extension(file_name);
    if (get_single_file_extension(get_image_extension(file_name)) == ".nrrd" &&
        to_lower_case(name).ends_with(kSlicerSuffix))
      name.resize(name.size() - kSlicerSuffix.size());
    const auto [entry, is_new] = masks.emplace(name, directory / file_name);
    require(is_new, "{} and {} are masks of the same case", entry->second.string(), file_name);
  }
  return masks;
}

std::vector<CaseFiles> find_training_cases(const fs::path& directory, const DatasetDescription& description,
                                           const Context* context) {
  std::vector<std::string> problems;
  std::vector<CaseFiles> cases =
      description.json.contains("dataset")
          ? read_listed_cases(directory, description.json["dataset"])
          : find_cases_in_directories(directory, description.get_channel_count(), context, problems);
  for (const CaseFiles& files : cases) {
    if (files.name.ends_with("_seg")) {
      problems.push_back(fmt::format(
          "case name {} ends in _seg, which is reserved for preprocessed label files; rename the case",
          files.name));
    }
  }
  const Index declared_case_count = with_error_context((directory / "dataset.json").string(), [&] {
    return get_json_field(description.json, "numTraining", std::ssize(cases));
  });
  if (declared_case_count != std::ssize(cases) || cases.empty()) {
    problems.push_back(fmt::format(
        "found {} cases, and \"numTraining\" in dataset.json is {}; both must be equal and positive",
        cases.size(), declared_case_count));
  }
  fail_if_any(problems, directory.string());
  return cases;
}

std::vector<std::string> get_case_names(std::span<const CaseFiles> cases) {
  std::vector<std::string> names;
  names.reserve(cases.size());
  for (const CaseFiles& files : cases) names.push_back(files.name);
  return names;
}

std::vector<fs::path> list_case_files(const CaseFiles& files) {
  std::vector<fs::path> paths =
      files.label_file.empty() ? std::vector<fs::path>() : list_image_files(files.label_file);
  for (const fs::path& image : files.image_files)
    std::ranges::move(list_image_files(image), std::back_inserter(paths));
  return paths;
}

}  // namespace nnunet
