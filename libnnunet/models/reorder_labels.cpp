#include "models/reorder_labels.h"

#include <fmt/ranges.h>

#include <set>

#include "dataset/fingerprint.h"
#include "evaluate/postprocess.h"
#include "formats/safetensors.h"
#include "model_archive/checkpoint_files.h"
#include "outputs/staged_directory.h"

namespace nnunet {
namespace {

// Returns the old output channel of each new one.
std::vector<Index> compute_channel_order(const LabelScheme& old_labels, const LabelScheme& new_labels) {
  require(!old_labels.has_regions() && !new_labels.has_regions(),
          "labels that are regions cannot be reordered");
  require(std::ranges::is_permutation(old_labels.names, new_labels.names),
          "the label names are {}; expected the model's, {}", new_labels.names, old_labels.names);
  const std::vector<OutputChannel> old_channels = old_labels.get_output_channels();
  std::vector<Index> order;
  for (const OutputChannel& channel : new_labels.get_output_channels())
    order.push_back(std::ranges::find(old_channels, channel.name, &OutputChannel::name) -
                    old_channels.begin());
  return order;
}

// A checkpoint's entries for prediction, with the rows of its segmentation layers in another order.
class ReorderedCheckpoint : public TensorSource {
 public:
  ReorderedCheckpoint(const fs::path& file, std::vector<Index> channel_order)
      : source_(open_checkpoint_source(file)), channel_order_(std::move(channel_order)) {
    const auto keep_keys = [&](const PickleValue& dict, std::initializer_list<std::string_view> keys) {
      return &objects_.filter_entries(
          dict, [&](std::string_view key, const PickleValue&) { return std::ranges::contains(keys, key); });
    };
    const PickleValue& root = source_->get_root();
    root_ = &objects_.set_entry(
        *keep_keys(root, {"network_weights", "trainer_name", "inference_allowed_mirroring_axes"}),
        "init_args", *keep_keys(root.at("init_args"), {"configuration", "fold"}));
    const PickleValue& weights = root.at("network_weights");
    for (std::size_t i = 0; i < weights.items.size(); i += 2) {
      if (!weights.get_item(i).text.contains("decoder.seg_layers.")) continue;
      const TensorInfo info = source_->describe_tensor(weights.get_item(i + 1));
      require(!info.shape.empty() && info.shape[0] == std::ssize(channel_order_),
              "tensor {:?} has shape {}; expected {} output channels", weights.get_item(i).text, info.shape,
              channel_order_.size());
      head_identities_.insert(info.identity);
    }
    require(!head_identities_.empty(), "the network has no segmentation layer named decoder.seg_layers.N");
  }

  const PickleValue& get_root() const override { return *root_; }
  bool is_tensor(const PickleValue& object) const override { return source_->is_tensor(object); }
  TensorInfo describe_tensor(const PickleValue& tensor) const override {
    return source_->describe_tensor(tensor);
  }

  void read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const override {
    if (!head_identities_.contains(describe_tensor(tensor).identity))
      return source_->read_bytes(tensor, consume);
    std::string bytes;
    source_->read_bytes(tensor, [&](std::string_view chunk) { bytes += chunk; });
    const std::size_t row_bytes = bytes.size() / channel_order_.size();
    for (const Index channel : channel_order_)
      consume(std::string_view(bytes).substr(channel * row_bytes, row_bytes));
  }

 private:
  std::unique_ptr<TensorSource> source_;
  std::vector<Index> channel_order_;
  ObjectStore objects_;
  const PickleValue* root_ = nullptr;
  std::set<std::string> head_identities_;
};

Postprocessing relabel_steps(Postprocessing steps, const LabelScheme& old_labels,
                             const LabelScheme& new_labels, std::span<const Index> channel_order) {
  std::map<int, int> new_values;
  for (std::size_t c = 0; c < channel_order.size(); ++c)
    new_values[old_labels.declared_values[channel_order[c]]] = new_labels.declared_values[c];
  for (PostprocessingStep& step : steps) {
    for (int& label : step.target.labels) label = new_values.at(label);
  }
  return steps;
}

}  // namespace

void reorder_labels(const Context& context, const ModelSelection& selection, const fs::path& labels_file,
                    const fs::path& output_directory) {
  const TrainedModel model = TrainedModel::open(selection);
  const DatasetDescription& old_dataset = model.description.dataset;
  require(
      model.description.configuration.previous_stage.empty(),
      "the labels of a cascade's second stage cannot be reordered, because they are also its input channels");
  const Json labels_json = read_json(labels_file);
  Json dataset_json = old_dataset.json;
  dataset_json["labels"] = labels_json.contains("labels") && labels_json["labels"].is_object()
                               ? labels_json["labels"]
                               : labels_json;
  const DatasetDescription new_dataset =
      with_error_context(labels_file.string(), [&] { return DatasetDescription(dataset_json); });
  const std::vector<Index> channel_order = with_error_context(
      labels_file.string(), [&] { return compute_channel_order(old_dataset.labels, new_dataset.labels); });

  write_new_directory(output_directory, [&](const fs::path& staging_directory) {
    for (const fs::path& file : model.checkpoints) {
      context.check_cancelled();
      with_error_context(file.string(), [&] {
        const ReorderedCheckpoint checkpoint(file, channel_order);
        write_safetensors(
            staging_directory / file.lexically_relative(model.directory).replace_extension(".safetensors"),
            checkpoint.get_root(), checkpoint);
      });
    }
    write_json(staging_directory / "dataset.json", new_dataset.json);
    for (const char* name : {"plans.json", kFingerprintFile}) {
      if (fs::exists(model.directory / name))
        copy_file_atomically(model.directory / name, staging_directory / name);
    }
    if (const fs::path file = model.directory / kDefaultPostprocessingFile; fs::exists(file))
      write_postprocessing(staging_directory / kDefaultPostprocessingFile,
                           relabel_steps(read_postprocessing(file, old_dataset.labels), old_dataset.labels,
                                         new_dataset.labels, channel_order));
  });
  context.log("Wrote {}, with {} of the folds", output_directory.string(), model.checkpoints.size());
}

}  // namespace nnunet
