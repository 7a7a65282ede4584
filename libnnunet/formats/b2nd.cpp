#include "formats/b2nd.h"

#include <b2nd.h>
#include <blosc2/filters-registry.h>
#include "runtime/parallel.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"

namespace nnunet {
namespace {

void initialize_blosc() {
  static std::once_flag init_flag;
  std::call_once(init_flag, [] {
    blosc2_init();
    // Runs Blosc2's jobs on the TBB arena instead of on a second thread pool.
    blosc2_set_threads_callback(
        [](void*, void (*run_job)(void*), int job_count, std::size_t job_bytes, void* jobs) {
          parallel_for(job_count, [&](Index i) { run_job(static_cast<char*>(jobs) + i * job_bytes); });
        },
        nullptr);
  });
}

void check_blosc_status(int status) {
  if (status < 0) fail("damaged or unreadable Blosc2 data ({})", blosc2_error_string(status));
}

// Splits `length` into equal parts of at most `max_length`, so that the last part is not mostly padding.
Index compute_part_length(Index length, Index max_length) {
  return ceil_div(length, ceil_div(length, max_length));
}

using B2ndArrayPtr = std::unique_ptr<b2nd_array_t, decltype(&b2nd_free)>;

// Compresses in memory, because Blosc2 reopens a file for each chunk and does not say why a write failed.
B2ndArrayPtr create_array(blosc2_cparams compression_params, const ArrayView& array,
                          const std::vector<std::int32_t>& chunk_shape,
                          const std::vector<std::int32_t>& block_shape) {
  compression_params.typesize = array.type.size_bytes;
  blosc2_storage storage = BLOSC2_STORAGE_DEFAULTS;
  storage.cparams = &compression_params;
  storage.contiguous = !array.bytes.empty();  // appending to a contiguous frame would copy it
  const std::unique_ptr<b2nd_context_t, decltype(&b2nd_free_ctx)> context(
      b2nd_create_ctx(&storage, static_cast<std::int8_t>(array.shape.size()), array.shape.data(),
                      chunk_shape.data(), block_shape.data(), array.type.get_numpy_name().c_str(),
                      DTYPE_NUMPY_FORMAT, nullptr, 0),
      b2nd_free_ctx);
  require(context != nullptr, "cannot compress an array: b2nd_create_ctx failed");
  b2nd_array_t* compressed_array = nullptr;
  check_blosc_status(array.bytes.empty() ? b2nd_empty(context.get(), &compressed_array)
                                         : b2nd_from_cbuffer(context.get(), &compressed_array,
                                                             array.bytes.data(), std::ssize(array.bytes)));
  return {compressed_array, b2nd_free};
}

void save_array(const fs::path& file, const b2nd_array_t& array) {
  std::uint8_t* frame = nullptr;
  std::int64_t frame_bytes = 0;
  bool is_frame_copied = false;
  check_blosc_status(b2nd_to_cframe(&array, &frame, &frame_bytes, &is_frame_copied));
  const std::unique_ptr<void, decltype(&std::free)> frame_owner(is_frame_copied ? frame : nullptr, std::free);
  write_file(file, {reinterpret_cast<const char*>(frame), static_cast<std::size_t>(frame_bytes)});
}

}  // namespace

struct B2ndArray {
  B2ndArrayPtr handle;
};

void write_b2nd(const fs::path& file, const ArrayView& array) {
  initialize_blosc();
  // Reading a patch decompresses every block that it overlaps. Blocks are long in x, the contiguous axis.
  const auto axis_count = std::ssize(array.shape);
  const bool is_2d = array.shape[axis_count - 3] == 1;
  const std::array<Index, 3> max_block_shape{8, is_2d ? 256 : 64, 128}, blocks_per_chunk{2, 4, 4};
  std::vector<std::int32_t> block_shape(axis_count, 1), chunk_shape(axis_count, 1);
  for (Index i = 0; i < 3; ++i) {
    const Index axis = axis_count - 3 + i,
                block_length = compute_part_length(array.shape[axis], max_block_shape[i]);
    block_shape[axis] = static_cast<std::int32_t>(block_length);
    chunk_shape[axis] = static_cast<std::int32_t>(
        block_length * compute_part_length(ceil_div(array.shape[axis], block_length), blocks_per_chunk[i]));
  }

  blosc2_cparams compression_params = BLOSC2_CPARAMS_DEFAULTS;
  compression_params.compcode = BLOSC_LZ4;
  compression_params.clevel = 5;
  compression_params.nthreads = static_cast<std::int16_t>(
      std::clamp<Index>(std::ssize(array.bytes) >> 24, 1, std::min(get_thread_count(), 16)));
  save_array(file, *create_array(compression_params, array, chunk_shape, block_shape));
}

B2ndVectorWriter::B2ndVectorWriter(ElementType type, Index chunk_length, Index block_length) {
  initialize_blosc();
  blosc2_cparams compression_params = BLOSC2_CPARAMS_DEFAULTS;
  compression_params.compcode = BLOSC_ZSTD;
  compression_params.clevel = 3;
  compression_params.filters[BLOSC2_MAX_FILTERS - 2] = BLOSC_SHUFFLE;
  compression_params.filters[BLOSC2_MAX_FILTERS - 1] = BLOSC_FILTER_BYTEDELTA;
  compression_params.filters_meta[BLOSC2_MAX_FILTERS - 1] = static_cast<std::uint8_t>(type.size_bytes);
  array_ = std::make_shared<B2ndArray>(create_array(compression_params, {type, {0}},
                                                    {static_cast<std::int32_t>(chunk_length)},
                                                    {static_cast<std::int32_t>(block_length)}));
}

void B2ndVectorWriter::append(std::string_view bytes) {
  if (!bytes.empty())
    check_blosc_status(b2nd_append(array_->handle.get(), bytes.data(), std::ssize(bytes), 0));
}

void B2ndVectorWriter::save(const fs::path& file) const { save_array(file, *array_->handle); }

B2ndReader::B2ndReader(const fs::path& file) : file_(file) {
  initialize_blosc();
  with_error_context(file.string(), [&] {
    require(fs::is_regular_file(file), "the file is missing");
    b2nd_array_t* array = nullptr;
    check_blosc_status(b2nd_open(file.c_str(), &array));
    array_ = std::make_shared<B2ndArray>(B2ndArrayPtr(array, b2nd_free));
    shape_.assign(array->shape, array->shape + array->ndim);
    compute_element_count(shape_);
    type_ = ElementType::parse(array->dtype != nullptr ? array->dtype : "");
    require(type_.size_bytes == array->sc->typesize,
            "the dtype has {} bytes per element, but the Blosc2 typesize is {}", type_.size_bytes,
            static_cast<int>(array->sc->typesize));
  });
}

template <class T>
Buffer<T> B2ndReader::read(std::span<const Index> start, std::span<const Index> stop) const {
  return with_error_context(file_.string(), [&] {
    require(start.size() == shape_.size(), "the array has {} axes; expected {}", shape_.size(), start.size());
    std::vector<Index> shape(start.size());
    std::ranges::transform(stop, start, shape.begin(), std::minus());
    Buffer<T> values(compute_element_count(shape));
    const bool is_same_type = type_ == ElementType::from_type<T>();
    Bytes raw_bytes(is_same_type ? 0 : values.size() * type_.size_bytes);
    void* destination = is_same_type ? static_cast<void*>(values.data()) : raw_bytes.data();
    check_blosc_status(b2nd_get_slice_cbuffer(array_->handle.get(), start.data(), stop.data(), destination,
                                              shape.data(), std::ssize(values) * type_.size_bytes));
    if (!is_same_type) convert_elements<T>(type_, as_string_view(raw_bytes), values);
    return values;
  });
}

template Buffer<Index> B2ndReader::read(std::span<const Index>, std::span<const Index>) const;
template Buffer<float> B2ndReader::read(std::span<const Index>, std::span<const Index>) const;
template Buffer<std::int16_t> B2ndReader::read(std::span<const Index>, std::span<const Index>) const;

}  // namespace nnunet
