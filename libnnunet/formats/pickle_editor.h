// Rewrites a pickle with some dictionary entries removed or replaced. Only objects that remain reachable
// are written, and those that are not edited keep their Python types.
#pragma once

#include <map>

#include "formats/pickle.h"

namespace nnunet {

class PickleEditor {
 public:
  using Node = PickleGraph::Node;

  explicit PickleEditor(const PickleGraph& graph) : graph_(graph) {}

  // Removes the entries of `dict` for which `is_kept` is false. A key that is not a string is passed as "".
  void filter_entries(Node dict, const std::function<bool(std::string_view key, Node value)>& is_kept);

  // Keeps the first `size` elements of `tuple`.
  void truncate_tuple(Node tuple, std::size_t element_count);
  void replace_object(Node node, const Json& value);

  bool has_edits() const { return !children_.empty() || !replacements_.empty(); }

  struct Result {
    std::string bytes;
    std::vector<Node> persistent_ids;  // that `bytes` refers to
  };
  Result serialize() const;

 private:
  class Serializer;

  const PickleGraph& graph_;
  std::map<std::pair<Node, PickleGraph::Role>, std::vector<Node>> children_;
  std::map<Node, std::string> replacements_;
};

}  // namespace nnunet
