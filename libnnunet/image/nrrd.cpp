// Reads NRRD through ITK. ITK rejects bzip2 encoding and a fourth axis without a `kinds` field, so such files
// are passed to it as a patched copy. gzip is decompressed here, because ITK skips the checksum of a stream
// that corruption has lengthened.
#include <bzlib.h>

#include <map>
#include <sstream>

#include "base/text.h"
#include "formats/gzip.h"
#include "image/stored_image.h"

namespace nnunet {
namespace {

// Returns the header, including the empty line that ends it. 3D Slicer's segment list can make it long.
std::string read_nrrd_header(const fs::path& file, int max_bytes = 1 << 16) {
  std::string file_prefix = read_file_prefix(file, max_bytes);
  const auto header_end = std::min(file_prefix.find("\n\n"), file_prefix.find("\n\r\n"));
  if (header_end != std::string::npos)
    return file_prefix.substr(0, file_prefix.find('\n', header_end + 1) + 1);
  if (std::ssize(file_prefix) < max_bytes) return file_prefix;
  require(max_bytes < 1 << 24, ErrorCode::limit_exceeded, "the NRRD header exceeds the limit of 16 MiB");
  return read_nrrd_header(file, 16 * max_bytes);
}

// NRRD field names of two words may omit the space, as in "data file" and "datafile".
std::string find_field_value(const std::string& header, const std::string& first_word,
                             const std::string& second_word) {
  const std::string_view value = find_header_value(header, first_word + " " + second_word);
  return std::string(value.empty() ? find_header_value(header, first_word + second_word) : value);
}

// Decompresses the gzip stream that follows the header or is in the detached data file.
Bytes decompress_gzip_voxels(const fs::path& file, const std::string& header, Index voxel_bytes,
                             HashingReader& file_reader) {
  constexpr Index kMaxExtraBytes = 1 << 20;  // such as another format's header
  const std::string name = find_field_value(header, "data", "file");
  const fs::path data_file = name.empty() ? file : file.parent_path() / name;
  require(fs::is_regular_file(data_file),
          "the data file {} is missing; compressed voxel data must be in a single file", data_file.string());
  const Bytes bytes = file_reader.read_file(data_file);
  std::string_view compressed_data = as_string_view(bytes).substr(name.empty() ? header.size() : 0);
  for (int skip_line_count = parse_integer(find_field_value(header, "line", "skip")).value_or(0);
       skip_line_count > 0 && !is_gzip(compressed_data) && compressed_data.contains('\n'); --skip_line_count)
    compressed_data.remove_prefix(compressed_data.find('\n') + 1);
  Bytes voxels = decompress_gzip(compressed_data, voxel_bytes + kMaxExtraBytes);
  require(std::ssize(voxels) >= voxel_bytes,
          "the file is truncated: found {} bytes; expected {}; copy it again", voxels.size(), voxel_bytes);
  return voxels;
}

// Adds a missing `kinds` field if `space directions` has a non-spatial axis.
void add_kinds_field(std::string& header) {
  const std::string directions(find_header_value(header, "space directions"));
  if (!find_header_value(header, "kinds").empty() || !directions.contains("none")) return;
  std::string kinds = "kinds:";
  std::istringstream words(directions);
  for (std::string word; words >> word;) kinds += word == "none" ? " list" : word[0] == '(' ? " domain" : "";
  header.insert(header.find("\nspace directions") + 1, kinds + "\n");
}

Bytes decompress_bzip2(std::string_view compressed_data, Index voxel_bytes) {
  require(std::max(voxel_bytes, std::ssize(compressed_data)) <= UINT_MAX, ErrorCode::limit_exceeded,
          "the bzip2 data has {} bytes, and the limit is 4 GiB; save the image with gzip",
          std::max(voxel_bytes, std::ssize(compressed_data)));
  Bytes bytes(voxel_bytes);
  auto output_length = static_cast<unsigned>(voxel_bytes);
  const int status =
      BZ2_bzBuffToBuffDecompress(bytes.data(), &output_length, const_cast<char*>(compressed_data.data()),
                                 static_cast<unsigned>(compressed_data.size()), 0, 0);
  require(status == BZ_OK && output_length == voxel_bytes,
          "the bzip2 data is truncated or damaged (status {}; expected {} bytes); copy the file again",
          status, voxel_bytes);
  return bytes;
}

// Before version 4.11, 3D Slicer stored each segment in a layer of its own, with the value 1.
std::vector<StoredSegment> parse_segments(const std::string& header) {
  std::vector<StoredSegment> segments;
  if (!header.contains("\nSegment0_")) return segments;
  std::map<std::string, std::string> fields;
  std::istringstream lines(header);
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (const auto separator = line.find(":="); separator != std::string::npos)
      fields[line.substr(0, separator)] = line.substr(separator + 2);
  }
  for (int index = 0;; ++index) {
    const auto get_field = [&](const char* key) { return fields[fmt::format("Segment{}_{}", index, key)]; };
    const std::string name = get_field("Name").empty() ? get_field("ID") : get_field("Name");
    if (name.empty()) return segments;
    const std::optional<int> value = parse_integer(get_field("LabelValue"));
    segments.push_back(
        {name, parse_integer(get_field("Layer")).value_or(value ? 0 : index), value.value_or(1)});
  }
}

StoredImage read_voxels(const fs::path& file, const std::string& original_header, ImageReadMode read_mode,
                        HashingReader& file_reader) {
  const std::string encoding = to_lower_case(find_header_value(original_header, "encoding"));
  const bool is_attached = find_field_value(original_header, "data", "file").empty(),
             is_bzip2 = encoding == "bzip2" || encoding == "bz2";
  std::string header = original_header;
  if (is_attached) add_kinds_field(header);
  if (is_attached && is_bzip2)
    header.replace(find_header_value(header, "encoding").data() - header.data(), encoding.size(), "raw");
  std::optional<ScratchDirectory> scratch_directory;
  const fs::path patched_file =
      header == original_header
          ? file
          : scratch_directory.emplace(fs::temp_directory_path()).get_path() / "mended.nrrd";
  if (scratch_directory) write_file(patched_file, header);
  StoredImage image = read_with_itk(patched_file, ".nrrd", ImageReadMode::header, file_reader);
  if (read_mode == ImageReadMode::header) return image;

  const Index voxel_bytes = image.get_value_count() * image.type.size_bytes;
  if (encoding == "gzip" || encoding == "gz") {
    image.bytes = decompress_gzip_voxels(file, original_header, voxel_bytes, file_reader);
    // With several channels, ITK may have to permute the channel axis.
    if (image.channel_count == 1 && std::ssize(image.bytes) == voxel_bytes &&
        parse_integer(find_field_value(original_header, "byte", "skip")) < 1) {
      image.type.is_byte_swapped =
          image.type.size_bytes > 1 && to_lower_case(find_header_value(original_header, "endian")) == "big";
      return image;
    }
    image = {};
  }
  if (scratch_directory) {
    const Bytes bytes = file_reader.read_file(file);
    const std::string_view stored_data = as_string_view(bytes).substr(original_header.size());
    write_file(
        patched_file,
        header.append(is_bzip2 ? as_string_view(decompress_bzip2(stored_data, voxel_bytes)) : stored_data));
  }
  return read_with_itk(patched_file, ".nrrd", read_mode, file_reader);
}

}  // namespace

StoredImage read_nrrd(const fs::path& file, ImageReadMode read_mode, HashingReader& file_reader) {
  const std::string header = read_nrrd_header(file);
  StoredImage image = read_voxels(file, header, read_mode, file_reader);
  image.segments = parse_segments(header);
  return image;
}

}  // namespace nnunet
