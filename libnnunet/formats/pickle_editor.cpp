#include "formats/pickle_editor.h"

#include <unordered_map>

namespace nnunet {

using Role = PickleGraph::Role;

class PickleEditor::Serializer {
 public:
  explicit Serializer(const PickleEditor& editor) : editor_(editor), graph_(editor.graph_) {}

  Result serialize() {
    // Python accepts every opcode under any protocol number, and PyTorch expects 2.
    result_.bytes = "\x80\x02";
    write_object(graph_.get_root(), 0);
    result_.bytes += '.';
    return std::move(result_);
  }

 private:
  static constexpr int kMaxDepth = 256;

  std::vector<Node> get_children(Node node, Role role) const {
    const auto edited_children = editor_.children_.find({node, role});
    return edited_children != editor_.children_.end() ? edited_children->second
                                                      : graph_.get_children(node, role);
  }

  void write_memo_instruction(char opcode, std::uint32_t key) {
    result_.bytes += opcode;
    result_.bytes += as_byte_view(std::array{key});
  }

  void write_items(Node node, Role role, char opcode, int depth) {
    const std::vector<Node> items = get_children(node, role);
    if (items.empty()) return;
    result_.bytes += '(';
    for (const Node item : items) write_object(item, depth + 1);
    result_.bytes += opcode;
  }

  void write_construction(Node node, int depth) {
    const PickleInstruction instruction = graph_.get_instruction(node);
    const std::vector<Node> operands = get_children(node, Role::operand);
    if (instruction.opcode == 't' || instruction.opcode == 0x91 || instruction.opcode == 'l')
      result_.bytes += '(';
    for (const Node operand : operands) write_object(operand, depth + 1);
    result_.bytes += instruction.encoded_bytes;
    if (instruction.opcode == 'Q') result_.persistent_ids.push_back(operands[0]);
  }

  void write_object(Node node, int depth) {
    require(depth < kMaxDepth, ErrorCode::limit_exceeded, "the pickle is nested more than {} deep",
            kMaxDepth);
    if (const auto key = memo_keys_.find(node); key != memo_keys_.end())
      return write_memo_instruction('j', key->second);
    const auto replacement = editor_.replacements_.find(node);
    const bool is_replaced = replacement != editor_.replacements_.end();
    if (is_replaced) {
      result_.bytes += replacement->second;
    } else {
      write_construction(node, depth);
    }
    if (graph_.is_shared(node)) {
      const auto key = static_cast<std::uint32_t>(memo_keys_.size());
      require(memo_keys_.emplace(node, key).second, "the pickle holds a tuple that contains itself");
      write_memo_instruction('r', key);
    }
    if (is_replaced) return;
    write_items(node, Role::list_item, 'e', depth);
    write_items(node, Role::set_item, '\x90', depth);
    write_items(node, Role::dict_item, 'u', depth);
    for (const Node state : get_children(node, Role::state)) {
      write_object(state, depth + 1);
      result_.bytes += 'b';
    }
  }

  const PickleEditor& editor_;
  const PickleGraph& graph_;
  std::unordered_map<Node, std::uint32_t> memo_keys_;
  Result result_;
};

void PickleEditor::filter_entries(Node dict, const std::function<bool(std::string_view, Node)>& is_kept) {
  const std::vector<Node> items = graph_.get_children(dict, Role::dict_item);
  std::vector<Node> kept_items;
  for (std::size_t i = 0; i < items.size(); i += 2) {
    if (is_kept(graph_.get_text(items[i]).value_or(""), items[i + 1]))
      kept_items.insert(kept_items.end(), {items[i], items[i + 1]});
  }
  if (kept_items != items) children_[{dict, Role::dict_item}] = std::move(kept_items);
}

void PickleEditor::truncate_tuple(Node tuple, std::size_t element_count) {
  std::vector<Node> elements = graph_.get_children(tuple, Role::operand);
  // The other opcodes for tuples have a fixed size.
  if (graph_.get_instruction(tuple).opcode != 't' || elements.size() <= element_count) return;
  elements.resize(element_count);
  children_[{tuple, Role::operand}] = std::move(elements);
}

void PickleEditor::replace_object(Node node, const Json& value) {
  const std::string pickle = PickleWriter().write_value(value).finish();
  replacements_[node] = pickle.substr(2, pickle.size() - 3);  // without PROTO and STOP
}

PickleEditor::Result PickleEditor::serialize() const { return Serializer(*this).serialize(); }

}  // namespace nnunet
