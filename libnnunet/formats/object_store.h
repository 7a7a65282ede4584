// Builds trees of Python objects. A new container may refer to the objects of other trees, so an edited copy
// shares everything that it does not change.
#pragma once

#include "formats/pickle.h"

namespace nnunet {

// The objects keep their addresses until the store is destroyed.
class ObjectStore {
 public:
  const PickleValue& add_object(PickleValue object) { return objects_.emplace_back(std::move(object)); }
  const PickleValue& add_text(std::string_view text);
  const PickleValue& add_json(const Json& value);

  // Both return a modified copy of `dict`. Keys that are not strings are passed to `should_keep` as "".
  using EntryPredicate = std::function<bool(std::string_view key, const PickleValue& value)>;
  const PickleValue& filter_entries(const PickleValue& dict, const EntryPredicate& should_keep);
  const PickleValue& set_entry(const PickleValue& dict, std::string_view key, const PickleValue& value);

  Index get_object_count() const { return std::ssize(objects_); }

 private:
  std::deque<PickleValue> objects_;
};

}  // namespace nnunet
