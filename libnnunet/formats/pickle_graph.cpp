// The pickle stack machine, for protocols 2 to 5.
#include "formats/pickle_graph.h"

#include <algorithm>

#include "base/error.h"

namespace nnunet {
namespace {

// Keeps offsets and edge indices within the bit fields of NodeRecord and EdgeRecord.
constexpr std::size_t kMaxPickleBytes = (std::size_t{1} << 29) - 1;

struct OperandLayout {
  std::size_t fixed_bytes = 0, length_prefix_bytes = 0;
  int line_count = 0;
};

OperandLayout get_operand_layout(unsigned char opcode) {
  switch (opcode) {  // clang-format off
    case '.': case '(': case 'N': case 0x88: case 0x89: case ']': case ')': case '}': case 0x8f: case 't':
    case 'l': case 0x91: case 0x85: case 0x86: case 0x87: case 'a': case 'e': case 0x90: case 's': case 'u':
    case 0x93: case 'R': case 0x81: case 'b': case 'Q': case 0x94: return {};
    case 'K': case 'q': case 'h': case 0x80: return {.fixed_bytes = 1};
    case 'M': return {.fixed_bytes = 2};
    case 'J': case 'r': case 'j': return {.fixed_bytes = 4};
    case 'G': case 0x95: return {.fixed_bytes = 8};
    case 0x8a: case 0x8c: case 'U': case 'C': return {.length_prefix_bytes = 1};
    case 0x8b: case 'X': case 'T': case 'B': return {.length_prefix_bytes = 4};
    case 0x8d: case 0x8e: case 0x96: return {.length_prefix_bytes = 8};
    case 'c': return {.line_count = 2};
    default: fail("unsupported pickle opcode 0x{:02x}; expected a pickle that holds only data", opcode);
  }  // clang-format on
}

std::uint64_t decode_unsigned(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t i = bytes.size(); i > 0; --i)
    value = value << 8 | static_cast<unsigned char>(bytes[i - 1]);
  return value;
}

}  // namespace

std::optional<PickleInstruction> decode_pickle_instruction(std::string_view bytes, std::size_t offset) {
  if (offset >= bytes.size()) return std::nullopt;
  bytes.remove_prefix(offset);
  const auto opcode = static_cast<unsigned char>(bytes[0]);
  const OperandLayout layout = get_operand_layout(opcode);
  const std::size_t header_bytes = 1 + layout.length_prefix_bytes;
  if (header_bytes > bytes.size()) return std::nullopt;
  std::size_t operand_bytes =
      layout.fixed_bytes + decode_unsigned(bytes.substr(1, layout.length_prefix_bytes));
  for (int line = 0; line < layout.line_count; ++line) {
    operand_bytes = bytes.find('\n', header_bytes + operand_bytes);
    if (operand_bytes == std::string_view::npos) return std::nullopt;
  }
  if (operand_bytes > bytes.size() - header_bytes) return std::nullopt;
  return PickleInstruction{opcode, bytes.substr(header_bytes, operand_bytes),
                           bytes.substr(0, header_bytes + operand_bytes)};
}

class PickleGraph::Parser {
 public:
  explicit Parser(PickleGraph& graph) : graph_(graph) {}

  Node parse() {
    while (true) {
      const auto instruction = decode_pickle_instruction(graph_.bytes_, offset_);
      if (!instruction) fail("the pickle is cut short at byte {}", offset_);
      if (instruction->opcode == '.') return get_top();
      execute_instruction(*instruction);
      offset_ += instruction->encoded_bytes.size();
    }
  }

 private:
  static constexpr Node kUnset = UINT32_MAX;

  void check_well_formed(bool condition) const {
    if (!condition) fail("the pickle is malformed at byte {}", offset_);
  }

  std::size_t get_frame_size() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  Node get_top() const {
    check_well_formed(get_frame_size() > 0);
    return stack_.back();
  }

  // Returns the number of objects above the mark.
  std::size_t pop_mark() {
    check_well_formed(!marks_.empty());
    const std::size_t child_count = get_frame_size();
    marks_.pop_back();
    return child_count;
  }

  // Moves the top `count` objects of the stack into `parent`.
  void pop_children(Node parent, Role role, std::size_t child_count) {
    NodeRecord& record = graph_.nodes_[parent];
    for (std::size_t i = stack_.size() - child_count; i < stack_.size(); ++i) {
      graph_.edges_.push_back({stack_[i], record.last_edge, static_cast<std::uint32_t>(role)});
      record.last_edge = graph_.edges_.size() - 1;
    }
    stack_.resize(stack_.size() - child_count);
  }

  void push_object(std::size_t operand_count, Role role = Role::operand) {
    check_well_formed(operand_count <= get_frame_size());
    const Node node = graph_.get_node_count();
    graph_.nodes_.push_back({offset_, 0, 0});
    pop_children(node, role, operand_count);
    stack_.push_back(node);
  }

  void extend_object(Role role, std::size_t child_count) {
    check_well_formed(child_count < get_frame_size() && (role != Role::dict_item || child_count % 2 == 0));
    const Node parent = stack_[stack_.size() - child_count - 1];
    const auto opcode = static_cast<unsigned char>(graph_.bytes_[graph_.nodes_[parent].offset]);
    const bool is_list = opcode == ']' || opcode == 'l';
    check_well_formed(opcode == 'R' || opcode == 0x81 || (role == Role::list_item && is_list) ||
                      (role == Role::set_item && opcode == 0x8f) ||
                      (role == Role::dict_item && opcode == '}'));
    pop_children(parent, role, child_count);
  }

  void store_memo(std::uint64_t key) {
    check_well_formed(key < graph_.bytes_.size() + 256);
    while (memo_.size() <= key) memo_.push_back(kUnset);
    memo_[key] = get_top();
  }

  void load_memo(std::uint64_t key) {
    check_well_formed(key < memo_.size() && memo_[key] != kUnset);
    graph_.nodes_[memo_[key]].is_shared = 1;
    stack_.push_back(memo_[key]);
  }

  void execute_instruction(const PickleInstruction& instruction) {
    switch (instruction.opcode) {  // clang-format off
      case 0x80: case 0x95: return;  // protocol and frame
      case '(': return marks_.push_back(static_cast<std::uint32_t>(stack_.size()));
      case 'q': case 'r': return store_memo(decode_unsigned(instruction.operand));
      case 0x94: return store_memo(memo_.size());
      case 'h': case 'j': return load_memo(decode_unsigned(instruction.operand));
      case 't': case 0x91: return push_object(pop_mark());
      case 'l': return push_object(pop_mark(), Role::list_item);
      case 0x85: case 'Q': return push_object(1);
      case 0x86: case 0x93: case 'R': case 0x81: return push_object(2);
      case 0x87: return push_object(3);
      case 'a': return extend_object(Role::list_item, 1);
      case 'e': return extend_object(Role::list_item, pop_mark());
      case 0x90: return extend_object(Role::set_item, pop_mark());
      case 's': return extend_object(Role::dict_item, 2);
      case 'u': return extend_object(Role::dict_item, pop_mark());
      case 'b': return extend_object(Role::state, 1);
      default: return push_object(0);
    }  // clang-format on
  }

  PickleGraph& graph_;
  std::uint32_t offset_ = 0;
  Buffer<Node> stack_, memo_;
  Buffer<std::uint32_t> marks_;
};

PickleGraph::PickleGraph(std::string_view bytes) : bytes_(bytes) {
  require(bytes.size() <= kMaxPickleBytes, ErrorCode::limit_exceeded,
          "the pickle has {} bytes, past the limit of {}", bytes.size(), kMaxPickleBytes);
  edges_.push_back({});
  root_ = Parser(*this).parse();
}

PickleInstruction PickleGraph::get_instruction(Node node) const {
  return decode_pickle_instruction(bytes_, nodes_[node].offset).value_or(PickleInstruction());
}

std::vector<PickleGraph::Node> PickleGraph::get_children(Node node, Role role) const {
  std::vector<Node> children;
  for (std::uint32_t edge = nodes_[node].last_edge; edge != 0; edge = edges_[edge].previous_edge) {
    if (static_cast<Role>(edges_[edge].role) == role) children.push_back(edges_[edge].child);
  }
  std::ranges::reverse(children);
  return children;
}

Index PickleGraph::count_children(Node node) const {
  Index child_count = 0;
  for (std::uint32_t edge = nodes_[node].last_edge; edge != 0; edge = edges_[edge].previous_edge)
    ++child_count;
  return child_count;
}

std::optional<std::string_view> PickleGraph::get_text(Node node) const {
  if (!std::string_view("XUT\x8c\x8d").contains(bytes_[nodes_[node].offset])) return std::nullopt;
  return get_instruction(node).operand;
}

std::optional<PickleGraph::Node> PickleGraph::find_value(Node dict, std::string_view key) const {
  const std::vector<Node> items = get_children(dict, Role::dict_item);
  for (std::size_t i = 0; i < items.size(); i += 2) {
    if (get_text(items[i]) == key) return items[i + 1];
  }
  return std::nullopt;
}

}  // namespace nnunet
