// Blosc2 N-dimensional arrays (.b2nd), from which a region can be read without decompressing the rest.
#pragma once

#include <memory>

#include "formats/array.h"
#include "platform/files.h"

namespace nnunet {

struct B2ndArray;

// The last three axes are spatial.
void write_b2nd(const fs::path& file, const ArrayView& array);

// Compresses a one-dimensional array of ascending integers piece by piece, in memory.
class B2ndVectorWriter {
 public:
  B2ndVectorWriter(ElementType type, Index chunk_length, Index block_length);

  void append(std::string_view bytes);
  void save(const fs::path& file) const;

 private:
  std::shared_ptr<B2ndArray> array_;
};

// Use one reader per thread.
class B2ndReader {
 public:
  explicit B2ndReader(const fs::path& file);

  const std::vector<Index>& get_shape() const { return shape_; }
  ElementType get_element_type() const { return type_; }

  // Returns the region [start, stop) in C order. T is float, std::int16_t or Index.
  template <class T>
  Buffer<T> read(std::span<const Index> start, std::span<const Index> stop) const;

 private:
  std::shared_ptr<B2ndArray> array_;
  fs::path file_;
  std::vector<Index> shape_;
  ElementType type_;
};

}  // namespace nnunet
