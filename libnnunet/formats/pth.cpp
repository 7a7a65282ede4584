#include "formats/pth.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace nnunet {
namespace {

constexpr std::array<std::pair<std::string_view, ElementType>, 5> kStorageTypes{
    {{"FloatStorage", {'f', 4}},
     {"DoubleStorage", {'f', 8}},
     {"HalfStorage", {'f', 2}},
     {"BFloat16Storage", {'B', 2}},
     {"LongStorage", {'i', 8}}}};

const PickleValue& unwrap_parameter(const PickleValue& object) {
  const PickleValue& tensor = object.is_call_to("_rebuild_parameter") ? object.get_item(0) : object;
  require(tensor.is_call_to("_rebuild_tensor_v2"),
          "expected a tensor, which is a call to _rebuild_tensor_v2 in the pickle");
  return tensor;
}

std::vector<Index> compute_c_order_strides(std::span<const Index> shape) {
  std::vector<Index> strides(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    strides[axis] = compute_element_count(shape.subspan(axis + 1));
  return strides;
}

// The storage and offset of a tensor's values. `array.bytes` is still empty.
struct TensorLocation {
  std::string storage_key;
  Index byte_offset;
  ArrayView array;
};

TensorLocation locate_tensor(const PickleValue& tensor) {
  const PickleValue& call = unwrap_parameter(tensor);
  const PickleValue& storage = call.get_item(0).get_item(0);
  const std::string& type_name = storage.get_item(1).text;
  const auto* type = std::ranges::find_if(kStorageTypes, [&](const auto& storage_type) {
    return type_name.substr(type_name.rfind('.') + 1) == storage_type.first;
  });
  require(type != kStorageTypes.end(), "the tensor storage type {:?} is not supported", type_name);
  require(call.get_item(2).items.size() <= 8, ErrorCode::limit_exceeded,
          "a tensor has {} axes; the limit is 8", call.get_item(2).items.size());
  TensorLocation location{
      storage.get_item(2).text,
      compute_element_count(std::array<Index, 2>{call.get_item(1).integer, type->second.size_bytes}),
      {type->second,
       call.get_item(2).to_json().get<std::vector<Index>>(),
       {},
       call.get_item(3).to_json().get<std::vector<Index>>()}};
  if (location.array.strides == compute_c_order_strides(location.array.shape)) location.array.strides.clear();
  return location;
}

bool is_pickled_tensor(const PickleValue& object) {
  return object.is_call_to("_rebuild_parameter") || object.is_call_to("_rebuild_tensor_v2");
}

TensorInfo describe_location(const TensorLocation& location) {
  const ArrayView& array = location.array;
  return {fmt::format("{} {} {} {} {}", location.storage_key, location.byte_offset,
                      array.type.get_numpy_name(), array.shape, array.strides),
          array.type, array.shape};
}

// The objects of a PthWriter, whose tensors each fill one storage.
class WrittenObjects : public TensorSource {
 public:
  WrittenObjects(std::string_view pickle, std::vector<std::string_view> storages)
      : pickle_(pickle), storages_(std::move(storages)) {}

  const PickleValue& get_root() const override { return pickle_.get_root(); }
  bool is_tensor(const PickleValue& object) const override { return is_pickled_tensor(object); }
  TensorInfo describe_tensor(const PickleValue& tensor) const override {
    return describe_location(locate_tensor(tensor));
  }
  void read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const override {
    consume(storages_.at(std::stoul(locate_tensor(tensor).storage_key)));
  }

 private:
  Pickle pickle_;
  std::vector<std::string_view> storages_;
};

}  // namespace

PthReader::PthReader(const fs::path& file, const std::function<Pickle(const PickleGraph&)>& decode)
    : container_(file, [&](const PthContainer&, const PickleGraph& graph) {
        pickle_ = std::make_unique<Pickle>(decode ? decode(graph) : Pickle(graph));
      }) {}

bool PthReader::is_tensor(const PickleValue& object) const { return is_pickled_tensor(object); }

TensorInfo PthReader::describe_tensor(const PickleValue& tensor) const {
  const TensorLocation location = locate_tensor(tensor);
  const Index capacity = (container_.get_storage_bytes(location.storage_key) - location.byte_offset) /
                         location.array.type.size_bytes;
  require(compute_element_count(location.array.shape) <= capacity,
          "a tensor has {} values, and its storage has only {}", compute_element_count(location.array.shape),
          capacity);
  return describe_location(location);
}

void PthReader::read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const {
  const Index element_count = compute_element_count(describe_tensor(tensor).shape);
  auto [storage_key, byte_offset, array] = locate_tensor(tensor);
  const Index element_bytes = array.type.size_bytes;
  if (array.strides.empty())
    return container_.read_storage(storage_key, byte_offset, element_count * element_bytes, consume);
  if (element_count == 0) return;
  Bytes bytes;
  container_.read_storage(storage_key, byte_offset, container_.get_storage_bytes(storage_key) - byte_offset,
                          [&](std::string_view chunk) { bytes.append_range(chunk); });
  array.bytes = as_string_view(bytes);
  array.validate_extent();
  // An element's bytes are treated as one more axis.
  for (Index& stride : array.strides) stride = compute_element_count(std::array{stride, element_bytes});
  array.shape.push_back(element_bytes);
  array.strides.push_back(1);
  consume(as_string_view(to_c_order(bytes, array.shape, array.strides)));
}

PthWriter& PthWriter::write_tensor(const ArrayView& array) {
  const auto is_same_storage = [&](std::string_view storage) {
    return storage.data() == array.bytes.data() && storage.size() == array.bytes.size();
  };
  const auto key = std::ranges::find_if(storages_, is_same_storage) - storages_.begin();
  if (key == std::ssize(storages_)) storages_.push_back(array.bytes);
  const auto* type = std::ranges::find_if(
      kStorageTypes, [&](const auto& storage_type) { return storage_type.second == array.type; });

  write_global("torch._utils", "_rebuild_tensor_v2").write_mark();
  write_mark()
      .write_value("storage")
      .write_global("torch", type->first)
      .write_value(std::to_string(key))
      .write_value("cpu");
  write_value(compute_element_count(array.shape)).close_tuple().write_persistent_id();
  write_value(0)
      .write_tuple(array.shape)
      .write_tuple(compute_c_order_strides(array.shape))
      .write_value(false);
  write_global("collections", "OrderedDict").write_mark().close_call().close_call();
  return *this;
}

std::unique_ptr<TensorSource> PthWriter::finish_in_memory() {
  return std::make_unique<WrittenObjects>(finish(), std::move(storages_));
}

void PthWriter::save(const fs::path& file) {
  const std::string pickle = finish();
  ZipWriter archive(file, /*should_compress=*/false);
  archive.add_buffers("archive/data.pkl", {pickle});
  archive.add_buffers("archive/byteorder", {"little"});
  for (std::size_t key = 0; key < storages_.size(); ++key) {
    archive.add_buffers(fmt::format("archive/data/{}", key), {storages_[key]});
  }
  archive.add_buffers("archive/version", {"3\n"});
  archive.commit();
}

}  // namespace nnunet
