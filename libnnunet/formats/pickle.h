// Reads and writes Python pickles as plain data. Names of classes and functions are recorded, never looked up
// or called.
#pragma once

#include <deque>

#include "formats/array.h"
#include "formats/json.h"
#include "formats/pickle_graph.h"

namespace nnunet {

// Limits the bytes that decoding allocates. Objects can be shared or contain themselves, so a small pickle
// can expand to an unbounded tree.
class PickleBudget {
 public:
  explicit PickleBudget(Index max_bytes) : max_bytes_(max_bytes) {}

  void charge(Index bytes) {
    charged_bytes_ += bytes;
    if (charged_bytes_ > max_bytes_)
      fail(ErrorCode::limit_exceeded,
           "the pickle holds too many values: decoding is past the limit of {} bytes", max_bytes_);
  }
  Index get_charged_bytes() const { return charged_bytes_; }

 private:
  Index max_bytes_, charged_bytes_ = 0;
};

// One decoded Python object.
struct PickleValue {
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    real,
    text,
    bytes,
    sequence,
    dict,
    global,
    call,
    persistent
  };

  Kind kind = Kind::none;
  bool is_tuple = false;  // of a sequence
  Index integer = 0;
  double real = 0;
  std::string text;                       // also bytes, and "module.name" for a global or a call
  std::vector<const PickleValue*> items;  // elements; alternating keys and values; or a call's arguments
  const PickleValue* state = nullptr;     // the state that the BUILD opcode set on a call's result

  const PickleValue& get_item(std::size_t index) const;
  const PickleValue* find(std::string_view key) const;
  const PickleValue& at(std::string_view key) const;
  bool is_call_to(std::string_view name) const;  // ignores the function's module

  // Throws unless this is a NumPy array or scalar.
  ArrayView to_array() const;

  // Converts containers, strings, numbers and NumPy values. Any other object becomes null.
  Json to_json() const;
  Json to_json(PickleBudget& budget) const;
};

class Pickle {
 public:
  explicit Pickle(std::string_view bytes);
  // With `keys`, decodes only those entries of the root dictionary.
  explicit Pickle(const PickleGraph& graph, std::span<const std::string_view> keys = {});
  Pickle(const PickleGraph& graph, PickleGraph::Node node, PickleBudget& budget);
  Pickle(Pickle&&) noexcept = default;
  Pickle& operator=(Pickle&&) noexcept = default;
  ~Pickle() = default;

  const PickleValue& get_root() const { return *root_; }

 private:
  std::deque<PickleValue> objects_;
  const PickleValue* root_ = nullptr;
};

Json decode_pickle_json(const PickleGraph& graph, PickleGraph::Node node);

// Decodes a dictionary of arbitrarily long lists, such as a training history, one element at a time.
Json decode_pickle_series(const PickleGraph& graph, PickleGraph::Node dict);

// Each open_* call is followed by the container's items and a close_* call.
class PickleWriter {
 public:
  // Protocol 2 has no bytes type, which `write_array` needs.
  explicit PickleWriter(char protocol = 3) : bytes_{'\x80', protocol} {}

  PickleWriter& write_value(const Json& value);  // arrays become lists
  PickleWriter& write_tuple(const Json& values);
  PickleWriter& write_array(const ArrayView& array);
  PickleWriter& write_global(std::string_view module, std::string_view name);

  PickleWriter& write_mark() { return write_raw("("); }
  PickleWriter& close_tuple() { return write_raw("t"); }
  PickleWriter& open_list() { return write_raw("]("); }
  PickleWriter& close_list() { return write_raw("e"); }
  PickleWriter& open_dict() { return write_raw("}("); }
  PickleWriter& close_dict() { return write_raw("u"); }
  // Follows write_global(), write_mark() and the arguments.
  PickleWriter& close_call() { return write_raw("tR"); }
  PickleWriter& write_persistent_id() { return write_raw("Q"); }

  std::string finish() { return std::move(write_raw(".").bytes_); }

 private:
  PickleWriter& write_raw(std::string_view bytes);
  PickleWriter& write_length_prefixed(char opcode, std::string_view bytes);

  std::string bytes_;
};

}  // namespace nnunet
