#include "preprocess/store.h"

#include <fmt/ranges.h>

#include <set>

#include "base/text.h"
#include "formats/b2nd.h"
#include "formats/npz.h"
#include "formats/zip.h"
#include "image/crop.h"

namespace nnunet {
namespace {

constexpr const char* kUnfinishedMarker = ".unfinished";

Shape get_spatial_shape(std::span<const Index> shape, const std::optional<Shape>& expected_shape = {}) {
  require((shape.size() == 3 || shape.size() == 4) && compute_element_count(shape) > 0,
          "expected a non-empty array with 3 or 4 axes, not one of shape {}", shape);
  const Shape spatial_shape{shape.end()[-3], shape.end()[-2], shape.end()[-1]};
  if (expected_shape && spatial_shape != *expected_shape)
    fail("the array has shape {}; expected {}", spatial_shape, *expected_shape);
  return spatial_shape;
}

template <class T>
Volume<T> read_b2nd(const fs::path& file, const std::optional<Box>& box,
                    const std::optional<Shape>& expected_shape) {
  const B2ndReader reader(file);
  const Shape shape = with_error_context(
      file.string(), [&] { return get_spatial_shape(reader.get_shape(), expected_shape); });
  const Box region = box.value_or(Box{{}, shape});
  require(std::ranges::equal(region.end, shape, std::less_equal()),
          "{} has shape {}, but the requested box ends at {}", file.string(), shape, region.end);
  const std::size_t axis_count = reader.get_shape().size();
  const Index channel_count = axis_count == 4 ? reader.get_shape()[0] : 1;
  const std::array<Index, 4> start{0, region.begin[0], region.begin[1], region.begin[2]};
  const std::array<Index, 4> stop{channel_count, region.end[0], region.end[1], region.end[2]};
  return {channel_count, region.get_shape(),
          reader.read<T>(std::span(start).last(axis_count), std::span(stop).last(axis_count))};
}

template <class T>
Volume<T> read_npz(const fs::path& file, const std::string& key, const std::optional<Box>& box,
                   const std::optional<Shape>& expected_shape) {
  return with_error_context(file.string(), [&] {
    const Bytes bytes = ZipReader(file).read(key + ".npy");
    const ArrayView array = parse_npy(as_string_view(bytes));
    const Shape shape = get_spatial_shape(array.shape, expected_shape);
    Volume<T> volume(array.shape.size() == 4 ? array.shape[0] : 1, shape, array.to_buffer<T>());
    return crop_volume(std::move(volume), box.value_or(Box{{}, shape}));
  });
}

template <class T>
Volume<T> read_b2nd_or_npz(const fs::path& directory, const std::string& name, const char* suffix,
                           const char* key, const std::optional<Box>& box,
                           const std::optional<Shape>& expected_shape = {}) {
  const fs::path file = directory / (name + suffix), npz_file = directory / (name + ".npz");
  return !fs::exists(file) && fs::exists(npz_file) ? read_npz<T>(npz_file, key, box, expected_shape)
                                                   : read_b2nd<T>(file, box, expected_shape);
}

template <class T>
void write_volume(const fs::path& file, const Volume<T>& volume) {
  const auto& [depth, height, width] = volume.shape;
  write_b2nd(file, {ElementType::from_type<T>(),
                    {volume.channel_count, depth, height, width},
                    as_byte_view(volume.values)});
}

std::vector<std::string> list_stored_case_names(const fs::path& directory) {
  std::set<std::string> names;
  for (const std::string& file : list_directory(directory)) {
    if (const auto name = parse_properties_file_name(file)) names.insert(*name);
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::string compute_settings_digest(const Plans& plans, const Configuration& configuration,
                                    const LabelScheme& labels) {
  Json settings{plans.reader.name,
                plans.reader.orientation,
                plans.reader.trust_arrays,
                plans.transpose.source_axes,
                configuration.preprocessing_settings,
                labels.declared_values,
                labels.label_count};
  for (const Target& target : labels.targets) settings.push_back(target.get_key());
  // Only CT normalisation uses the intensity statistics, which change whenever a case is added.
  if (std::ranges::contains(configuration.normalization_schemes, NormalizationScheme::ct))
    settings.push_back(to_json(plans.intensities));
  return compute_digest(settings.dump());
}

// The stamp is stored as "SETTINGS:SHA256". In format 1, the settings are followed directly by a digest of
// file sizes and timestamps, which is ignored.
CaseStamp CaseStore::read_case_stamp(const std::string& name) const {
  const std::string text = read_stamp(get_properties_file(name));
  const std::size_t digest_length = compute_digest("").size();
  return {text.substr(0, digest_length),
          text.size() > digest_length && text[digest_length] == ':' ? text.substr(digest_length + 1) : ""};
}

void CaseStore::check_settings(const std::string& settings_digest) const {
  const CaseStamp stamp = read_case_stamp(list_case_names().front());
  require(stamp.settings_digest.empty() || stamp.settings_digest == settings_digest,
          "{} was preprocessed for other plans or labels; run nnunet_preprocess again", directory_.string());
}

std::vector<std::string> CaseStore::list_case_names() const {
  require(fs::is_directory(directory_), "{} is missing; run nnunet_preprocess for this configuration",
          directory_.string());
  std::vector<std::string> names = list_stored_case_names(directory_);
  require(!fs::exists(directory_ / kUnfinishedMarker) && !names.empty(),
          "{} is unfinished; run nnunet_preprocess again", directory_.string());
  return names;
}

Shape CaseStore::read_shape(const std::string& name) const {
  const fs::path file = directory_ / (name + ".b2nd");
  return fs::exists(file) ? get_spatial_shape(B2ndReader(file).get_shape()) : read_mask(name).shape;
}

Image CaseStore::read_image(const std::string& name, const std::optional<Box>& box) const {
  return read_b2nd_or_npz<float>(directory_, name, ".b2nd", "data", box);
}

Mask CaseStore::read_mask(const std::string& name, const std::optional<Box>& box) const {
  return read_b2nd_or_npz<Label>(directory_, name, "_seg.b2nd", "seg", box);
}

std::optional<SamplingStore> CaseStore::open_sampling_store() const {
  if (!SamplingStore::is_complete(get_sampling_directory())) return std::nullopt;
  return SamplingStore(get_sampling_directory());
}

void CaseStore::begin_update() const {
  write_file(directory_ / kUnfinishedMarker, "");
  fs::remove_all(get_sampling_directory());
}

void CaseStore::finish_update(std::span<const std::string> names) const {
  const std::set<std::string> retained_names(std::from_range, names);
  for (const std::string& name : list_stored_case_names(directory_)) {
    if (!retained_names.contains(name)) remove_case(name);
  }

  fs::remove(directory_ / kUnfinishedMarker);
}

void CaseStore::remove_case(const std::string& name) const {
  for (const char* suffix : kPropertiesSuffixes) fs::remove(directory_ / (name + suffix));
  for (const char* suffix : {".b2nd", "_seg.b2nd", ".npz", ".npy", "_seg.npy"})
    fs::remove(directory_ / (name + suffix));
}

bool CaseStore::has_arrays(const std::string& name) const {
  return fs::exists(directory_ / (name + ".b2nd")) && fs::exists(directory_ / (name + "_seg.b2nd"));
}

bool CaseStore::needs_finishing(std::span<const std::string> names) const {
  return !fs::is_directory(directory_) || fs::exists(directory_ / kUnfinishedMarker) ||
         list_stored_case_names(directory_).size() != names.size();
}

void CaseStore::write_case(const std::string& name, const Case& prepared_case, const ImageReader& reader,
                           const LabelScheme& labels, const CaseStamp& stamp) const {
  // The .pkl file is removed first and written last, so a valid stamp implies that both arrays are complete.
  if (fs::exists(get_properties_file(name))) remove_case(name);
  write_volume(directory_ / (name + ".b2nd"), prepared_case.image);
  write_volume(directory_ / (name + "_seg.b2nd"), prepared_case.mask);
  write_properties(get_properties_file(name), reader, prepared_case.geometry,
                   sample_class_locations(prepared_case.mask, labels),
                   stamp.settings_digest + ":" + stamp.case_sha256);
}

void write_previous_stage_mask(const fs::path& directory, const std::string& name, const Mask& mask) {
  write_b2nd(
      directory / (name + ".b2nd"),
      {ElementType::from_type<Label>(), {mask.shape.begin(), mask.shape.end()}, as_byte_view(mask.values)});
}

Mask read_previous_stage_mask(const fs::path& directory, const std::string& name, const Shape& shape,
                              const std::optional<Box>& box) {
  return with_error_context("the previous-stage mask of " + name, [&] {
    return read_b2nd_or_npz<Label>(directory, name, ".b2nd", "seg", box, shape);
  });
}

}  // namespace nnunet
