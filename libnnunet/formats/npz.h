// NumPy's .npy arrays, and the .npz archives that hold them.
#pragma once

#include "formats/array.h"
#include "formats/zip.h"

namespace nnunet {

ArrayView parse_npy(std::string_view bytes);
void write_npy(const fs::path& file, const ArrayView& array);  // `array` is in C order

// Reads one array of a .npz file in chunks, so that it need not fit in memory.
class NpzReader {
 public:
  NpzReader(const fs::path& file, const std::string& key);

  const std::vector<Index>& get_shape() const { return array_.shape; }

  // Fills `destination` from `first_index` on, in C order. Unless `can_seek`, reads must be sequential.
  void read(Index first_index, std::span<float> destination);
  bool can_seek() const { return entry_.can_seek() || !array_.strides.empty(); }

 private:
  ZipReader::Entry entry_;
  ArrayView array_;
  Index header_bytes_ = 0;
  Buffer<float> c_order_values_;  // the whole array in C order, if it is stored in Fortran order
};

// Writes one float array to a temporary .npy file, which `commit` packs into the .npz archive.
class NpzWriter {
 public:
  NpzWriter(const fs::path& file, std::string key, std::span<const Index> shape);

  void append(std::span<const float> values) { npy_file_.append(as_byte_view(values)); }
  // The temporary .npy file and the offset of its values, for a caller that does not write sequentially.
  const fs::path& get_temporary_path() const { return npy_file_.get_temporary_path(); }
  Index get_header_bytes() const { return header_bytes_; }

  void commit();

 private:
  fs::path file_;
  std::string key_;
  AtomicFile npy_file_;
  Index header_bytes_;
};

}  // namespace nnunet
