// Decodes parts of a pickle's object graph into values.
#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

#include "formats/pickle.h"

namespace nnunet {
namespace {

using Kind = PickleValue::Kind;
using Node = PickleGraph::Node;
using Role = PickleGraph::Role;

constexpr std::size_t kMaxNameLength = 256, kMaxArgumentCount = 16, kMaxSeriesCount = 8192;

Index decode_integer(std::string_view bytes, bool is_signed) {
  require(bytes.size() <= 8, ErrorCode::limit_exceeded,
          "the pickle holds an integer of {} bytes; the limit is 8", bytes.size());
  if (bytes.empty()) return 0;
  std::uint64_t value = 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  const auto unused_bit_count = is_signed ? 64 - 8 * bytes.size() : 0;
  return static_cast<Index>(value << unused_bit_count) >> unused_bit_count;
}

// Protocol 2 has no bytes type, and stores each byte as one Latin-1 character of a UTF-8 string.
std::string encode_latin1(std::string_view utf8) {
  std::string bytes;
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const bool is_two_byte = (utf8[i] & 0x80) != 0 && i + 1 < utf8.size();
    bytes += is_two_byte ? static_cast<char>(((utf8[i] & 3) << 6) | (utf8[i + 1] & 0x3f)) : utf8[i];
    if (is_two_byte) ++i;
  }
  return bytes;
}

// Uses a work list instead of recursion, since a pickle can nest to any depth.
class Decoder {
 public:
  Decoder(const PickleGraph& graph, std::deque<PickleValue>& objects, PickleBudget& budget)
      : graph_(graph), objects_(objects), budget_(budget) {}

  // The object is empty until `decode_pending` has run.
  const PickleValue* request_object(Node node) {
    budget_.charge(sizeof(void*));
    if (const auto existing_entry = shared_objects_.find(node); existing_entry != shared_objects_.end())
      return existing_entry->second;
    budget_.charge(sizeof(PickleValue));
    PickleValue* object = &objects_.emplace_back();
    if (graph_.is_shared(node)) shared_objects_[node] = object;
    pending_objects_.emplace_back(node, object);
    return object;
  }

  void decode_pending() {
    while (!pending_objects_.empty()) {
      const auto [node, object] = pending_objects_.back();
      pending_objects_.pop_back();
      *object = decode_object(node);
      budget_.charge(std::ssize(object->text));
    }
  }

 private:
  // Also charges for the traversal, because one argument tuple can be shared by many calls.
  std::vector<Node> get_children(Node node, Role role) {
    budget_.charge(graph_.count_children(node));
    return graph_.get_children(node, role);
  }

  std::vector<const PickleValue*> request_children(Node node, Role role) {
    std::vector<const PickleValue*> items;
    for (const Node child : get_children(node, role)) items.push_back(request_object(child));
    return items;
  }

  std::string decode_global_name(Node node) {
    const PickleInstruction instruction = graph_.get_instruction(node);
    std::string_view module, name;
    if (instruction.opcode == 'c') {
      module = instruction.operand.substr(0, instruction.operand.find('\n'));
      name = instruction.operand.substr(module.size() + 1, instruction.operand.size() - module.size() - 2);
    } else {
      require(instruction.opcode == 0x93, "the pickle is malformed: a call's target is not a global name");
      const std::vector<Node> parts = get_children(node, Role::operand);
      module = graph_.get_text(parts[0]).value_or("");
      name = graph_.get_text(parts[1]).value_or("");
    }
    require(module.size() + name.size() < kMaxNameLength, ErrorCode::limit_exceeded,
            "a global name in the pickle has {} bytes, past the limit of {}", module.size() + name.size(),
            kMaxNameLength - 1);
    return fmt::format("{}.{}", module, name);
  }

  PickleValue decode_call(Node node) {
    const std::vector<Node> operands = get_children(node, Role::operand);
    std::string function = decode_global_name(operands[0]);
    if (function == "collections.OrderedDict" || function == "collections.defaultdict")
      return {.kind = Kind::dict, .items = request_children(node, Role::dict_item)};
    const unsigned char opcode = graph_.get_instruction(operands[1]).opcode;
    require(opcode == ')' || opcode == 't' || (opcode >= 0x85 && opcode <= 0x87),
            "the pickle is malformed: the arguments of {} are not a tuple", function);
    const std::vector<Node> arguments = get_children(operands[1], Role::operand);
    require(arguments.size() <= kMaxArgumentCount, ErrorCode::limit_exceeded,
            "a call in the pickle has {} arguments, past the limit of {}", arguments.size(),
            kMaxArgumentCount);
    if (function == "_codecs.encode" && !arguments.empty())
      return {.kind = Kind::bytes, .text = encode_latin1(graph_.get_text(arguments[0]).value_or(""))};
    PickleValue call{.kind = Kind::call, .text = std::move(function)};
    for (const Node argument : arguments) call.items.push_back(request_object(argument));
    if (const std::vector<Node> states = get_children(node, Role::state); !states.empty())
      call.state = request_object(states.back());
    return call;
  }

  PickleValue decode_object(Node node) {
    const PickleInstruction instruction = graph_.get_instruction(node);
    const std::string_view operand = instruction.operand;
    switch (instruction.opcode) {  // clang-format off
      case 0x88: return {.kind = Kind::boolean, .integer = 1};
      case 0x89: return {.kind = Kind::boolean, .integer = 0};
      case 'K': case 'M': return {.kind = Kind::integer, .integer = decode_integer(operand, false)};
      case 'J': case 0x8a: case 0x8b: return {.kind = Kind::integer, .integer = decode_integer(operand, true)};
      case 'G':
        return {.kind = Kind::real, .real = std::bit_cast<double>(std::byteswap(decode_integer(operand, false)))};
      case 0x8c: case 'U': case 'X': case 'T': case 0x8d: return {.kind = Kind::text, .text = std::string(operand)};
      case 'C': case 'B': case 0x8e: case 0x96: return {.kind = Kind::bytes, .text = std::string(operand)};
      case ')': case 't': case 0x85: case 0x86: case 0x87: case 0x91:
        return {.kind = Kind::sequence, .is_tuple = true, .items = request_children(node, Role::operand)};
      case ']': case 'l': return {.kind = Kind::sequence, .items = request_children(node, Role::list_item)};
      case 0x8f: return {.kind = Kind::sequence, .items = request_children(node, Role::set_item)};
      case '}': return {.kind = Kind::dict, .items = request_children(node, Role::dict_item)};
      case 'c': case 0x93: return {.kind = Kind::global, .text = decode_global_name(node)};
      case 'R': case 0x81: return decode_call(node);
      case 'Q': return {.kind = Kind::persistent, .items = request_children(node, Role::operand)};
      default: return {};
    }  // clang-format on
  }

  const PickleGraph& graph_;
  std::deque<PickleValue>& objects_;
  PickleBudget& budget_;
  std::unordered_map<Node, const PickleValue*> shared_objects_;
  std::vector<std::pair<Node, PickleValue*>> pending_objects_;
};

// The budget for decoded objects that are all in memory at the same time.
PickleBudget make_memory_budget(const PickleGraph& graph) {
  return PickleBudget((Index{96} << 20) + 4 * graph.get_byte_count());
}

}  // namespace

Pickle::Pickle(std::string_view bytes) : Pickle(PickleGraph(bytes)) {}

Pickle::Pickle(const PickleGraph& graph, std::span<const std::string_view> keys) {
  PickleBudget budget = make_memory_budget(graph);
  Decoder decoder(graph, objects_, budget);
  if (keys.empty()) {
    root_ = decoder.request_object(graph.get_root());
  } else {
    PickleValue& dict = objects_.emplace_back(PickleValue{.kind = Kind::dict});
    for (const std::string_view key : keys) {
      const std::optional<Node> value = graph.find_value(graph.get_root(), key);
      if (!value) continue;
      dict.items.push_back(&objects_.emplace_back(PickleValue{.kind = Kind::text, .text = std::string(key)}));
      dict.items.push_back(decoder.request_object(*value));
    }
    root_ = &dict;
  }
  decoder.decode_pending();
}

Pickle::Pickle(const PickleGraph& graph, PickleGraph::Node node, PickleBudget& budget) {
  Decoder decoder(graph, objects_, budget);
  root_ = decoder.request_object(node);
  decoder.decode_pending();
}

Json decode_pickle_json(const PickleGraph& graph, PickleGraph::Node node) {
  PickleBudget budget = make_memory_budget(graph);
  return Pickle(graph, node, budget).get_root().to_json();
}

Json decode_pickle_series(const PickleGraph& graph, PickleGraph::Node dict) {
  // Each element is released before the next is decoded, so `work_budget` bounds time and not memory.
  PickleBudget work_budget((Index{256} << 20) + 32 * graph.get_byte_count());
  PickleBudget json_budget((Index{64} << 20) + 4 * graph.get_byte_count());
  const std::vector<Node> entries = graph.get_children(dict, Role::dict_item);
  require(entries.size() / 2 <= kMaxSeriesCount, ErrorCode::limit_exceeded,
          "the pickle holds {} series, past the limit of {}", entries.size() / 2, kMaxSeriesCount);
  Json result = Json::object();
  for (std::size_t i = 0; i < entries.size(); i += 2) {
    const std::string_view name = graph.get_text(entries[i]).value_or("");
    if (name.empty() || name.size() >= kMaxNameLength) continue;
    work_budget.charge(graph.count_children(entries[i + 1]));
    Json& series = result[std::string(name)] = Json::array();
    for (const Node element : graph.get_children(entries[i + 1], Role::list_item)) {
      PickleBudget memory_budget = make_memory_budget(graph);
      series.push_back(Pickle(graph, element, memory_budget).get_root().to_json(json_budget));
      work_budget.charge(memory_budget.get_charged_bytes());
    }
  }
  return result;
}

}  // namespace nnunet
