#include "architectures/registry.h"

#include <fmt/ranges.h>

#include <mutex>
#include <ranges>
#include <set>

#include "architectures/primus.h"
#include "architectures/unet.h"
#include "base/error.h"

namespace nnunet {
namespace {

struct Definition {
  ArchitectureBuilder build;
  std::map<std::string, double> default_arguments;
};

// Entries are never changed or removed, so references to them stay valid without the lock.
struct Registry {
  std::mutex mutex;
  std::map<std::string, Definition> definitions{
      {kPlainUNet, {build_plain_unet}},
      {kResidualUNet, {build_residual_unet}},
      {kPrimus, {build_primus, make_primus_architecture("S").arguments}}};
};

Registry& get_registry() {
  static Registry registry;
  return registry;
}

const Definition& get_definition(const std::string& class_name) {
  Registry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  require(registry.definitions.contains(class_name), "the architecture {} is not supported; expected {}",
          class_name, fmt::join(std::views::keys(registry.definitions), " or "));
  return registry.definitions.at(class_name);
}

void validate_graph(const Graph& graph, Index output_channel_count) {
  require(!graph.outputs.empty(), "the network has no output; call add_output");
  const Shape& patch_size = graph.get_patch_size();
  for (const int output : graph.outputs) {
    const Node& node = graph.nodes[output];
    require(node.channel_count == output_channel_count, "the output {:?} has {} channels; expected {}",
            node.name, node.channel_count, output_channel_count);
    require(output != graph.outputs[0] || node.shape == patch_size,
            "the largest output, {:?}, has shape {}; expected the patch size {}", node.name, node.shape,
            patch_size);
    for (int axis = 0; axis < 3; ++axis)
      require(patch_size[axis] % node.shape[axis] == 0,
              "the output {:?} has shape {}, which does not divide the patch size {}", node.name, node.shape,
              patch_size);
  }
  std::set<std::string_view> names;
  for (const Parameter& parameter : graph.parameters)
    require(names.insert(parameter.name).second, "two parameters are named {:?}", parameter.name);
}

}  // namespace

void register_architecture(const std::string& class_name, ArchitectureBuilder build,
                           std::map<std::string, double> default_arguments) {
  require(!class_name.empty() && !class_name.contains('.') && build,
          "cannot register the architecture {:?}; expected a name without dots, and a builder", class_name);
  Registry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  Definition definition{std::move(build), std::move(default_arguments)};
  require(registry.definitions.try_emplace(class_name, std::move(definition)).second,
          "the architecture {} is already registered", class_name);
}

std::map<std::string, double> get_default_arguments(const std::string& class_name) {
  return get_definition(class_name).default_arguments;
}

Graph build_network(const Architecture& architecture, Index input_channel_count, Index output_channel_count,
                    const Shape& patch_size) {
  Graph graph{.dimension_count = architecture.dimension_count,
              .nodes = {{.name = "input", .channel_count = input_channel_count, .shape = patch_size}}};
  GraphBuilder builder(graph);
  const Definition& definition = get_definition(architecture.class_name);
  with_error_context(architecture.class_name, [&] {
    definition.build(builder, architecture, output_channel_count);
    validate_graph(graph, output_channel_count);
  });
  return graph;
}

}  // namespace nnunet
