// The fast CPU back end: inference and training sessions on a CpuProgram.
#include "backends/backend.h"
#include "backends/cpu/executor.h"
#include "backends/fused_layers.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

auto make_method_selector(Precision precision) {
  return [precision](const Convolution& convolution) {
    return choose_method(convolution, precision == Precision::bf16);
  };
}

// Small patches are batched, so that the low-resolution layers amortize loading their weights and occupy all
// threads.
Index choose_batch_size(const ExecutionConfig& execution, const Shape& patch_size) {
  if (execution.prediction_batch_size > 0) return execution.prediction_batch_size;
  return std::clamp<Index>(
      std::max(2, get_thread_count()) * (Index{1} << 18) / compute_voxel_count(patch_size), 1, 64);
}

class CpuInferenceModel : public InferenceModel {
 public:
  CpuInferenceModel(const ExecutionConfig& execution, const Graph& graph)
      : graph_(graph),
        program_(graph, {.batch_size = choose_batch_size(execution, graph.get_patch_size()),
                         .select_method = make_method_selector(execution.precision)}) {}

  void add_weights(std::span<const float> weights) override {
    weight_sets_.push_back(program_.pack_all_weights(weights.data()));
  }
  std::unique_ptr<InferenceSession> make_session() const override { return std::make_unique<Session>(*this); }

  Index get_max_batch_size() const override { return program_.options.batch_size; }
  Index estimate_weight_set_bytes() const override { return program_.estimate_packed_bytes(); }
  Index estimate_session_bytes() const override { return program_.memory.get_arena_bytes(); }

 private:
  class Session : public InferenceSession {
   public:
    explicit Session(const CpuInferenceModel& model) : model_(model.shared_from_this(), &model) {}

    Index get_batch_size() const override { return model_->get_max_batch_size(); }

    TensorView run(std::size_t weight_set_index, const TensorView& patches) override {
      validate_patches(patches, model_->graph_, get_batch_size());
      executor_.forward(patches.get_data<float>(), patches.batch_size,
                        model_->weight_sets_.at(weight_set_index));
      return {executor_.get_logits(0), patches.batch_size, model_->graph_.get_output_channel_count(),
              patches.shape};
    }

   private:
    std::shared_ptr<const CpuInferenceModel> model_;
    CpuExecutor executor_{model_->program_};
  };

  Graph graph_;
  CpuProgram program_;
  std::vector<std::vector<LayerWeights>> weight_sets_;
};

class CpuTrainingSession : public TrainingSession {
 public:
  CpuTrainingSession(const ExecutionConfig& execution, const TrainingConfig& config, TrainingState state)
      : config_(config),
        state_(std::move(state)),
        trained_ranges_(config.compute_trained_ranges()),
        gradient_(state_.weights.size(), 0),
        program_(config.network, {.batch_size = config.batch_size,
                                  .output_count = config.head_weights.size(),
                                  .is_trained = config.find_trained_parameters(),
                                  .select_method = make_method_selector(execution.precision)}) {
    if (!execution.on_span) return;
    executor_.on_timing = [this, on_span = execution.on_span](int layer_index, std::string_view name,
                                                              double seconds) {
      on_span(fmt::format("{}: {}", program_.graph.layers[layer_index].name, name), seconds);
    };
  }

  std::future<double> run_training_step(const BatchView& batch, double learning_rate) override {
    forward(batch, true);
    const double loss = compute_total_loss(batch.labels.get_data<Label>(), true);
    if (!std::isfinite(loss)) return make_ready_future<double>(NAN);
    executor_.backward(state_.weights.data(), gradient_);
    if (!std::isfinite(apply_optimizer_step(config_.optimizer, learning_rate, trained_ranges_,
                                            gradient_.data(), state_.weights.data(), state_.optimizer))) {
      return make_ready_future<double>(NAN);
    }
    executor_.update_running_statistics(state_.weights.data());
    return make_ready_future(loss);
  }

  std::future<ValidationMetrics> run_validation_step(const BatchView& batch) override {
    forward(batch, false);
    ValidationMetrics metrics{.overlaps = compute_validation_overlaps(config_, executor_.get_logits(0),
                                                                      batch.labels.get_data<Label>())};
    metrics.loss = compute_total_loss(batch.labels.get_data<Label>(), false);
    return make_ready_future(metrics);
  }

  Buffer<float> compute_slice_logits(const BatchView& batch, Index slice_index) override {
    forward(batch, false);
    return extract_slice_logits(config_, executor_.get_logits(0), slice_index);
  }

  Index get_memory_bytes() const override {
    return program_.memory.get_arena_bytes() +
           Index{sizeof(float)} * config_.network.weight_count * (3 + std::ssize(state_.optimizer.slots));
  }
  void reserve_memory() override { executor_.reserve_memory(); }
  const TrainingState& get_state() override { return state_; }
  std::span<const float> get_gradient() override { return gradient_; }

 private:
  void forward(const BatchView& batch, bool is_training) {
    config_.validate_batch(batch);
    executor_.forward(batch.images.get_data<float>(), state_.weights.data(),
                      is_training ? std::optional(config_.make_drop_path_sampler(state_.optimizer.step_count))
                                  : std::nullopt);
  }

  double compute_total_loss(const Label* labels, bool needs_gradient) {
    double total_loss = 0;
    for (std::size_t head = 0; head < config_.head_weights.size(); ++head) {
      const Index voxel_count =
          compute_voxel_count(config_.network.nodes[config_.network.outputs[head]].shape);
      if (head > 0) {
        downsampled_labels_.resize(config_.batch_size * voxel_count);
        downsample_labels(labels, config_.batch_size, config_.get_patch_size(),
                          config_.network.get_downsample_factor(head), downsampled_labels_.data());
      }
      const double head_weight = config_.head_weights[head];
      total_loss += head_weight * compute_loss(config_.loss, config_.batch_size, voxel_count,
                                               executor_.get_logits(head),
                                               head > 0 ? downsampled_labels_.data() : labels,
                                               needs_gradient ? std::optional(head_weight) : std::nullopt);
    }
    return total_loss;
  }

  TrainingConfig config_;
  TrainingState state_;
  std::vector<TrainedRange> trained_ranges_;
  Buffer<float> gradient_;
  CpuProgram program_;
  CpuExecutor executor_{program_, config_.loss.shard};
  Buffer<Label> downsampled_labels_;
};

class CpuBackend : public Backend {
 public:
  std::string find_unsupported_operation(const Graph& graph) const override {
    return find_unsupported_layer(graph, [](const FusedGraph& fused_graph, const Layer& layer) {
      const auto has_norm = [&](int input) { return fused_graph.layers[input].has_norm(); };
      return layer.pattern == Pattern::attention && std::ranges::any_of(layer.inputs, has_norm)
                 ? "attention directly after an instance or batch norm"
                 : "";
    });
  }

  std::shared_ptr<InferenceModel> make_inference_model(const ExecutionConfig& execution,
                                                       const Graph& graph) const override {
    return std::make_shared<CpuInferenceModel>(execution, graph);
  }

  std::unique_ptr<TrainingSession> make_training_session(const ExecutionConfig& execution,
                                                         const TrainingConfig& config,
                                                         TrainingState state) const override {
    return std::make_unique<CpuTrainingSession>(execution, config, std::move(state));
  }
};

}  // namespace

const Backend& get_cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace nnunet
