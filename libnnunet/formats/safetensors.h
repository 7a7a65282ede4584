// nnU-Net 2.9's .safetensors checkpoints. One tensor holds the checkpoint's dictionary as tagged JSON.
#pragma once

#include <map>

#include "formats/object_store.h"
#include "formats/tensor_source.h"
#include "platform/mapped_file.h"

namespace nnunet {

// Maps the file. The root of a plain state dict is {"network_weights": its tensors}.
class SafetensorsReader : public TensorSource {
 public:
  explicit SafetensorsReader(const fs::path& file);

  const PickleValue& get_root() const override { return *root_; }
  bool is_tensor(const PickleValue& object) const override;
  TensorInfo describe_tensor(const PickleValue& tensor) const override;
  void read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const override;
  bool supports_concurrent_reads() const override { return true; }

 private:
  const ArrayView& get_array(const PickleValue& tensor) const;

  MappedFile mapping_;
  ObjectStore objects_;
  std::map<std::string, ArrayView> arrays_;
  const PickleValue* root_ = nullptr;
};

// Writes the dictionary `root`, whose tensors are those of `source`.
void write_safetensors(const fs::path& file, const PickleValue& root, const TensorSource& source);

// A hash of all objects and tensor values, which does not depend on the file format.
std::string compute_content_sha256(const TensorSource& source);

}  // namespace nnunet
