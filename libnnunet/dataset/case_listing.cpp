#include "dataset/case_listing.h"

#include <fmt/ranges.h>

#include "base/text.h"
#include "image/dicom.h"

namespace nnunet {
namespace {

constexpr std::array kUnsupportedExtensions{
    ".jpg",    ".jpeg",   ".jpe",     ".jfif",    ".jp2",    ".j2k",    ".jxl",     ".gif",     ".webp",
    ".heic",   ".heif",   ".avif",    ".pgm",     ".ppm",    ".pbm",    ".pnm",     ".tga",     ".exr",
    ".btf",    ".tf8",    ".svs",     ".ndpi",    ".scn",    ".mrxs",   ".czi",     ".nd2",     ".lif",
    ".lsm",    ".oib",    ".ims",     ".mrc",     ".dm3",    ".dm4",    ".mgz",     ".mgh",     ".mnc",
    ".mif",    ".par",    ".rec",     ".vtk",     ".vti",    ".img",    ".raw",     ".npy",     ".npz",
    ".h5",     ".hdf5",   ".mat",     ".zarr",    ".b2nd",   ".img.gz", ".gipl.gz", ".nrrd.gz", ".mha.gz",
    ".mnc.gz", ".dcm.gz", ".nii.bz2", ".nii.zst", ".nii.xz", ".nii.zip"};

// Returns the stem of `file_name` if it names an image in an unsupported format; otherwise "".
std::string get_unsupported_image_stem(const std::string& file_name) {
  const std::string lowercase_name = to_lower_case(file_name);
  for (const std::string_view extension : kUnsupportedExtensions) {
    if (lowercase_name.ends_with(extension))
      return file_name.substr(0, lowercase_name.size() - extension.size());
  }
  // With any other extension, the suffix _0000 marks an image, unless the extension is for text or metadata.
  const std::size_t suffix_offset = lowercase_name.rfind("_0000.");
  const bool is_metadata =
      std::ranges::contains(std::array<std::string_view, 10>{".json", ".txt", ".csv", ".xml", ".yaml", ".log",
                                                             ".pkl", ".bval", ".bvec", ".md5"},
                            fs::path(lowercase_name).extension().string());
  return suffix_offset == std::string::npos || is_metadata ? "" : file_name.substr(0, suffix_offset + 5);
}

struct ChannelFile {
  std::string case_name;
  std::optional<int> channel;  // from a suffix such as _0001
  std::string stem;
  fs::path path;
};

ChannelFile parse_channel_suffix(const std::string& stem, const fs::path& path,
                                 const CaseListingOptions& options) {
  const bool has_suffix =
      stem.size() > 5 && stem[stem.size() - 5] == '_' && !options.case_names.contains(stem);
  const int channel = has_suffix ? parse_integer(stem.substr(stem.size() - 4)).value_or(-1) : -1;
  // A suffix that is too large for a channel index, as in scan_2021.nii.gz, is part of the case name.
  if (channel < 0 || channel >= std::max<Index>(options.channel_count, 100))
    return {stem, std::nullopt, stem, path};
  return {stem.substr(0, stem.size() - 5), channel, stem, path};
}

// True if the numeric suffixes of `files` enumerate cases instead of channels: patient_0001 and patient_0002
// are separate cases if there is no patient_0000 and one file contains all `channel_count` channels.
bool are_numbered_cases(std::span<const ChannelFile> files, Index channel_count) {
  if (std::ranges::any_of(files, [](const ChannelFile& file) { return file.channel.value_or(0) == 0; }))
    return false;
  try {
    return channel_count == 1 || read_image_geometry({}, files[0].path).channel_count >= channel_count;
  } catch (const Error&) {
    return false;  // the missing channel is reported instead
  }
}

void add_case(CaseListing& listing, const std::string& name, std::span<const ChannelFile> files,
              Index channel_count) {
  std::map<int, fs::path> files_by_channel;
  std::vector<std::string> problems;
  for (const ChannelFile& file : files) {
    const auto [entry, is_new] = files_by_channel.emplace(file.channel.value_or(0), file.path);
    if (is_new) continue;
    problems.push_back(fmt::format("{} and {} are the same channel of one case",
                                   entry->second.filename().string(), file.path.filename().string()));
  }
  const auto& [last_channel, last_file] = *files_by_channel.rbegin();
  if (last_channel >= channel_count) {
    problems.push_back(
        fmt::format("{} is channel {}, but dataset.json declares {} in all; if the numbers "
                    "denote cases, append _0000 to each file's name",
                    last_file.filename().string(), last_channel, channel_count));
  }
  // One file can contain several channels, so there may be fewer files than `channel_count`. Their channel
  // indices must still be consecutive from 0.
  for (int channel = 0; channel < std::min<Index>(last_channel, channel_count); ++channel) {
    if (!files_by_channel.contains(channel))
      problems.push_back(
          fmt::format("{}_{:04}{} is missing", name, channel, get_image_extension(last_file.string())));
  }
  if (!problems.empty()) return listing.failures.push_back({name, fmt::to_string(fmt::join(problems, "; "))});
  CaseFiles& case_files = listing.cases.emplace_back(CaseFiles{name});
  for (const auto& [channel, file] : files_by_channel) case_files.image_files.push_back(file);
}

}  // namespace

std::string get_image_stem(const std::string& file_name) {
  const bool has_dicom_extension = to_lower_case(file_name).ends_with(".dcm");
  return has_dicom_extension ? file_name.substr(0, file_name.size() - 4) : strip_image_extension(file_name);
}

std::vector<std::string> list_unused_entries(const fs::path& directory, std::span<const fs::path> images) {
  std::vector<std::string> names = list_directory(directory);
  std::set<std::string> used_names;
  const auto erase_used_names = [&] {
    std::erase_if(names, [&](const std::string& name) { return used_names.contains(name); });
  };
  for (const fs::path& image : images) used_names.insert(image.filename().string());
  erase_used_names();
  for (const fs::path& image : images) {
    if (names.empty() || !fs::is_regular_file(image)) continue;
    try {
      used_names.insert(list_image_files(image).back().filename().string());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): reading the case reports the unreadable header
    }
  }
  erase_used_names();
  return names;
}

CaseListing list_cases(const fs::path& directory, const CaseListingOptions& options) {
  std::map<std::string, std::vector<ChannelFile>> groups;
  std::vector<fs::path> images;
  for (const std::string& file_name : list_directory(directory)) {
    const fs::path path = directory / file_name;
    const bool is_image = fs::is_directory(path)
                              ? !list_dicom_files(path).empty()
                              : !get_image_extension(file_name).empty() || is_dicom_file(path);
    if (!is_image || options.excluded_files.contains(path)) continue;
    const ChannelFile file = parse_channel_suffix(get_image_stem(file_name), path, options);
    groups[file.case_name].push_back(file);
    images.push_back(path);
  }

  std::map<std::string, std::vector<ChannelFile>> files_by_case;
  for (auto& [name, files] : groups) {
    const bool has_numbered_cases = are_numbered_cases(files, options.channel_count);
    for (ChannelFile& file : files) {
      if (has_numbered_cases) file.channel.reset();
      files_by_case[has_numbered_cases ? file.stem : name].push_back(file);
    }
  }
  CaseListing listing;
  for (const auto& [name, files] : files_by_case) add_case(listing, name, files, options.channel_count);

  // An unsupported file with the name of an existing case, such as a JPEG preview, is skipped. Any other
  // unsupported image is reported as a failed case.
  std::map<std::string, std::vector<std::string>> unsupported_by_case;
  for (const std::string& file_name : list_unused_entries(directory, images)) {
    const std::string stem = get_unsupported_image_stem(file_name);
    const std::string name = stem.ends_with("_0000") ? stem.substr(0, stem.size() - 5) : stem;
    (name.empty() || files_by_case.contains(name) ? listing.skipped_names : unsupported_by_case[name])
        .push_back(file_name);
  }
  for (const auto& [name, file_names] : unsupported_by_case) {
    listing.failures.push_back(
        {name, fmt::format("the format of {} is not supported; convert it to NIfTI, NRRD, PNG or TIFF",
                           fmt::join(file_names, " and "))});
  }
  return listing;
}

void log_skipped_entries(const Context& context, const fs::path& directory,
                         std::span<const std::string> names) {
  if (!names.empty())
    context.log("{}: skipped {} (no image of a case)", directory.string(), join_file_names(names));
}

}  // namespace nnunet
