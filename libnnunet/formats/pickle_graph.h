// The object graph of a pickle, at 8 bytes per object and per reference. Values stay in the pickle's bytes,
// so that parts can be skipped, decoded (formats/pickle.h) or copied (formats/pickle_editor.h) independently.
#pragma once

#include <optional>
#include <string_view>

#include "platform/buffer.h"

namespace nnunet {

struct PickleInstruction {
  unsigned char opcode = 0;
  std::string_view operand;        // without its length prefix
  std::string_view encoded_bytes;  // the whole instruction
};

// Returns nothing if `bytes` ends inside the instruction. Throws for an opcode that is not supported.
std::optional<PickleInstruction> decode_pickle_instruction(std::string_view bytes, std::size_t offset);

class PickleGraph {
 public:
  using Node = std::uint32_t;

  // How an object refers to another. A dictionary's keys and values alternate.
  enum class Role : std::uint8_t { operand, list_item, set_item, dict_item, state };

  // `bytes` must outlive the graph. Time and memory are linear in its size.
  explicit PickleGraph(std::string_view bytes);

  Node get_root() const { return root_; }
  Node get_node_count() const { return static_cast<Node>(nodes_.size()); }
  Index get_byte_count() const { return std::ssize(bytes_); }

  // The instruction that created the object.
  PickleInstruction get_instruction(Node node) const;
  std::vector<Node> get_children(Node node, Role role) const;
  Index count_children(Node node) const;  // of all roles
  bool is_shared(Node node) const { return nodes_[node].is_shared != 0; }

  std::optional<std::string_view> get_text(Node node) const;
  std::optional<Node> find_value(Node dict, std::string_view key) const;

 private:
  class Parser;

  struct NodeRecord {
    std::uint32_t offset;
    std::uint32_t last_edge : 31, is_shared : 1;
  };
  struct EdgeRecord {
    Node child;
    std::uint32_t previous_edge : 29, role : 3;
  };

  std::string_view bytes_;
  Buffer<NodeRecord> nodes_;
  Buffer<EdgeRecord> edges_;  // edge 0 terminates every list
  Node root_ = 0;
};

}  // namespace nnunet
