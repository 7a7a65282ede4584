// The accessors of PickleValue, and its conversion to NumPy arrays and JSON.
#include <unordered_map>

#include "formats/pickle.h"

namespace nnunet {
namespace {

using Kind = PickleValue::Kind;

ElementType parse_numpy_dtype(const PickleValue& dtype) {
  require(dtype.is_call_to("dtype") && dtype.state != nullptr, "a pickled NumPy array has no valid dtype");
  return ElementType::parse(dtype.state->get_item(1).text + dtype.get_item(0).text);
}

std::vector<Index> to_integer_vector(const PickleValue& sequence) {
  std::vector<Index> values;
  values.reserve(sequence.items.size());
  for (const PickleValue* item : sequence.items) values.push_back(item->integer);
  return values;
}

class JsonBuilder {
 public:
  explicit JsonBuilder(PickleBudget& budget) : budget_(budget) {}

  Json build_value(const PickleValue& object, int depth) {
    charge_values(1 + std::ssize(object.text) / 16, depth);
    switch (object.kind) {  // clang-format off
      case Kind::boolean: return object.integer != 0;
      case Kind::integer: return object.integer;
      case Kind::real: return object.real;
      case Kind::text: return object.text;
      case Kind::sequence: return build_list(object, depth);
      case Kind::dict: return build_dict(object, depth);
      default: break;
    }  // clang-format on
    if (!object.is_call_to("scalar") && !object.is_call_to("_reconstruct") &&
        !object.is_call_to("_frombuffer")) {
      return nullptr;
    }
    const ArrayView array = object.to_array();
    charge_values(array.validate_extent(), depth);
    const Buffer<double> values = array.to_buffer<double>();
    const double* next_value = values.data();
    return build_nested_array(next_value, array.shape, array.type.kind == 'f', depth);
  }

 private:
  void charge_values(Index value_count, int depth) {
    budget_.charge(value_count * Index{sizeof(Json)});
    if (depth >= 64)
      fail(ErrorCode::limit_exceeded, "the pickle is nested too deeply: the limit is 64 levels");
  }

  // Charges 8 values for a container's allocations, so that a tree of small lists also exhausts the budget.
  Json make_container(Json::value_t type, int depth) {
    charge_values(8, depth);
    return type;
  }

  Json build_list(const PickleValue& object, int depth) {
    Json result = make_container(Json::value_t::array, depth);
    for (const PickleValue* item : object.items) result.push_back(build_value(*item, depth + 1));
    return result;
  }

  Json build_dict(const PickleValue& object, int depth) {
    Json result = make_container(Json::value_t::object, depth);
    // ordered_json looks up keys by linear search, so `values_by_key` indexes them.
    auto& entries = result.get_ref<Json::object_t&>();
    charge_values(4 * std::ssize(object.items), depth);
    entries.reserve(object.items.size() / 2);
    std::unordered_map<std::string, Json*> values_by_key;
    for (std::size_t i = 0; i < object.items.size(); i += 2) {
      const Json key = build_value(object.get_item(i), depth + 1);
      const std::string name = key.is_string() ? key.get<std::string>() : key.dump();
      Json*& value = values_by_key[name];
      if (value == nullptr) value = &entries.emplace_back(name, nullptr).second;
      *value = build_value(object.get_item(i + 1), depth + 1);
    }
    return result;
  }

  Json build_nested_array(const double*& next_value, std::span<const Index> shape, bool is_floating_point,
                          int depth) {
    charge_values(1, depth);
    if (shape.empty()) {
      const double value = *next_value++;
      return is_floating_point || std::abs(value) > 0x1p62 ? Json(value) : Json(static_cast<Index>(value));
    }
    Json result = make_container(Json::value_t::array, depth);
    for (Index i = 0; i < shape[0]; ++i)
      result.push_back(build_nested_array(next_value, shape.subspan(1), is_floating_point, depth + 1));
    return result;
  }

  PickleBudget& budget_;
};

}  // namespace

const PickleValue& PickleValue::get_item(std::size_t index) const {
  require(index < items.size(), "an object in the pickle has {} items; expected at least {}", items.size(),
          index + 1);
  return *items[index];
}

const PickleValue* PickleValue::find(std::string_view key) const {
  for (std::size_t i = 0; kind == Kind::dict && i < items.size(); i += 2) {
    if (items[i]->kind == Kind::text && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

const PickleValue& PickleValue::at(std::string_view key) const {
  const PickleValue* value = find(key);
  if (value == nullptr) fail("\"{}\" is missing", key);
  return *value;
}

bool PickleValue::is_call_to(std::string_view name) const {
  return kind == Kind::call && std::string_view(text).substr(text.rfind('.') + 1) == name;
}

ArrayView PickleValue::to_array() const {
  if (is_call_to("scalar")) return {parse_numpy_dtype(get_item(0)), {}, get_item(1).text};
  const bool is_from_buffer = is_call_to("_frombuffer");
  require(is_from_buffer || (is_call_to("_reconstruct") && state != nullptr),
          "expected a NumPy array, which is a call to _reconstruct or _frombuffer in the pickle");
  ArrayView array =
      is_from_buffer
          ? ArrayView{parse_numpy_dtype(get_item(1)), to_integer_vector(get_item(2)), get_item(0).text}
          : ArrayView{parse_numpy_dtype(state->get_item(2)), to_integer_vector(state->get_item(1)),
                      state->get_item(4).text};
  require(array.shape.size() <= 8, ErrorCode::limit_exceeded, "a NumPy array has {} axes; the limit is 8",
          array.shape.size());
  if (is_from_buffer ? get_item(3).text == "F" : state->get_item(3).integer != 0) array.use_fortran_order();
  return array;
}

Json PickleValue::to_json() const {
  PickleBudget budget(Index{64} << 20);
  return to_json(budget);
}

Json PickleValue::to_json(PickleBudget& budget) const { return JsonBuilder(budget).build_value(*this, 0); }

}  // namespace nnunet
