#include "models/trainer_names.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/text.h"

namespace nnunet {
namespace {

constexpr std::string_view kBaseName = "nnunettrainer";
constexpr std::size_t kMaxNameLength = 255;

// In lower case. '#' matches a sequence of digits.
constexpr auto kKnownParts = std::to_array<std::string_view>({
    // clang-format off
    "_",
    // Epochs
    "#epochs", "#epoch", "#ep", "ep#", "#kepochs", "#_epochs", "epochs#", "#k", "benchmark", "nodataloading",
    // Memory use
    "sv", "chunked",
    // Mirroring
    "nomirroring", "nomirror", "no_mirroring", "onlymirror#",
    // Augmentation and sampling
    "da#", "noda", "dasegord#", "daord#", "segord#", "ord#", "nodummy2dda", "nodummy2d", "mosaic", "pgps",
    "probabilisticoversampling", "probabilisticoversampling_#",
    // Loss
    "loss", "dice", "ce", "bce", "topk", "topk#", "ls#", "nosmooth", "focal", "tversky", "cldice",
    "skeletonrecall", "nodeepsupervision",
    // Learning rate
    "#en#", "lr#", "lr#en#", "lr#e#", "lr#e_#", "lr_#en#", "quarterlr", "halflr", "cosanneal", "warmup",
    // Optimiser
    "vanilla", "adam", "adamw", "adan", "sgd",
    // nnU-Net's batch norm trainer, whose running statistics are in the checkpoint
    "bn",
    // clang-format on
});

// The length of the prefix of `text` that matches `pattern`, or 0.
std::size_t match_prefix(std::string_view text, std::string_view pattern) {
  std::size_t length = 0;
  for (const char expected : pattern) {
    const std::string_view remaining_text = text.substr(length);
    const std::size_t match_length =
        expected == '#' ? std::min(remaining_text.find_first_not_of("0123456789"), remaining_text.size())
                        : static_cast<std::size_t>(remaining_text.starts_with(expected));
    if (match_length == 0) return 0;
    length += match_length;
  }
  return length;
}

}  // namespace

bool is_known_trainer(std::string_view name) {
  if (name.size() > kMaxNameLength) return false;
  const std::string text = to_lower_case(name);
  if (!text.starts_with(kBaseName)) return false;
  // `is_matched[offset]` is true if the text before `offset` is kBaseName followed by entries of kKnownParts.
  std::vector<bool> is_matched(text.size() + 1);
  is_matched[kBaseName.size()] = true;
  for (std::size_t offset = 0; offset < text.size(); ++offset) {
    if (!is_matched[offset]) continue;
    for (const std::string_view part : kKnownParts)
      is_matched[offset + match_prefix(std::string_view(text).substr(offset), part)] = true;
  }
  return is_matched.back();
}

}  // namespace nnunet
