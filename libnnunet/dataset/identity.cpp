#include "dataset/identity.h"

#include "formats/hash.h"

namespace nnunet {

Json describe_labels(const LabelScheme& labels) {
  Json description{labels.declared_values, labels.class_order, labels.ignore_label.value_or(-1)};
  for (const Target& target : labels.targets) description.push_back({target.name, target.labels});
  return description;
}

std::string combine_case_hashes(const CaseFiles& files, const LabelScheme& labels,
                                const std::string& image_hash, const std::string& label_hash) {
  // NRRD segments are mapped to labels by name, so the hash of such a case includes the label definitions.
  const bool depends_on_label_names =
      get_single_file_extension(get_image_extension(files.label_file.string())) == ".nrrd";
  return compute_sha256(image_hash + label_hash +
                        (depends_on_label_names ? describe_labels(labels).dump() : ""));
}

std::string hash_case(const CaseFiles& files, const LabelScheme& labels) {
  return combine_case_hashes(files, labels, hash_image_files(files.image_files),
                             hash_image_files({&files.label_file, 1}));
}

}  // namespace nnunet
