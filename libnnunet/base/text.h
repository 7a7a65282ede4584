// String helpers: case conversion, integer parsing, spelling suggestions and checksums.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace nnunet {

std::string to_lower_case(std::string_view text);

bool is_yaml_file(std::string_view name);

// Parses `text` as a decimal integer. Returns nullopt unless all of it is consumed.
std::optional<int> parse_integer(std::string_view text);

// Returns "did you mean X?" if one of `choices` is close to `input` in edit distance, or else lists them.
std::string format_suggestion(std::string_view input, std::span<const std::string> choices);

// Returns the CRC-32 and the Adler-32 of `text` in hexadecimal. Detects changes; is not cryptographic.
std::string compute_digest(std::string_view text);

}  // namespace nnunet
