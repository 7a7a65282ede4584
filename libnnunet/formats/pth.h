// PyTorch's .pth files: one pickle, and the storages that hold the values of its tensors.
#pragma once

#include "formats/pth_container.h"
#include "formats/tensor_source.h"

namespace nnunet {

class PthReader : public TensorSource {
 public:
  // `decode` selects the parts of the pickle that `get_root` returns; the default is all.
  explicit PthReader(const fs::path& file, const std::function<Pickle(const PickleGraph&)>& decode = {});

  const PickleValue& get_root() const override { return pickle_->get_root(); }
  bool is_tensor(const PickleValue& object) const override;
  TensorInfo describe_tensor(const PickleValue& tensor) const override;
  // A contiguous tensor needs 1 MiB of memory.
  void read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const override;

 private:
  std::unique_ptr<Pickle> pickle_;
  PthContainer container_;
};

class PthWriter : public PickleWriter {
 public:
  PthWriter() : PickleWriter(2) {}  // torch.load warns about any other protocol

  // `array.bytes` must stay valid until the file is saved. Tensors with the same `array.bytes` share one
  // storage.
  PthWriter& write_tensor(const ArrayView& array);

  // Either finishes the pickle. The second returns its objects and tensors without writing a file.
  void save(const fs::path& file);
  std::unique_ptr<TensorSource> finish_in_memory();

 private:
  std::vector<std::string_view> storages_;
};

}  // namespace nnunet
