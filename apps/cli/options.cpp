// Argument parsing and --help. cxxopts supports neither `-tr` nor `-f 0 1 2`, so each flag is first rewritten
// as "--optionN VALUE", where N is the option's index.
#define CXXOPTS_NO_REGEX
#define CXXOPTS_VECTOR_DELIMITER '\0'
#include <fmt/ranges.h>

#include <cxxopts.hpp>
#include <sstream>

#include "base/text.h"
#include "cli/command.h"

namespace nnunet {
namespace {

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

std::string make_option_key(std::size_t option_index) { return fmt::format("option{}", option_index); }

bool is_flag_like(std::string_view argument) {
  return argument.size() > 1 && argument[0] == '-' &&
         std::isdigit(static_cast<unsigned char>(argument[1])) == 0 && argument[1] != '.';
}

template <class T>
void parse_value(T& target, const std::string& text) {
  if constexpr (std::is_same_v<T, double>) {
    char* end = nullptr;
    target = std::strtod(text.c_str(), &end);
    require(!text.empty() && *end == '\0' && std::isfinite(target), "{:?} is not a number", text);
  } else if constexpr (std::is_same_v<T, int>) {
    const auto number = parse_integer(text);
    if (!number) fail("{:?} is not a whole number", text);
    target = *number;
  } else if constexpr (std::is_same_v<T, bool>) {
    target = true;
  } else {
    require(!text.empty(), "the value is empty");
    target = text;
  }
}

template <class T>
void parse_value(std::optional<T>& target, const std::string& text) {
  parse_value(target.emplace(), text);
}

template <class T>
void parse_value(std::vector<T>& target, const std::string& text) {
  parse_value(target.emplace_back(), text);
}

template <class T>
std::string format_default_value(const T& value) {
  if constexpr (std::is_same_v<T, std::vector<std::string>>) return fmt::format("{}", fmt::join(value, " "));
  if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, int> || std::is_same_v<T, double>)
    return fmt::format("{}", value);
  return "";
}

}  // namespace

bool Command::Option::is_list() const {
  return std::visit([]<class T>(T*) { return kIsList<T>; }, target);
}

Command& Command::register_option(const std::string& flags, Target target, std::string help,
                                  bool is_required) {
  std::istringstream flag_stream(flags);
  const std::string default_text =
      std::visit([](const auto* value) { return format_default_value(*value); }, target);
  if (!is_required && !default_text.empty()) help += fmt::format(" (default: {})", default_text);
  options_.push_back(
      {{std::istream_iterator<std::string>(flag_stream), {}}, target, std::move(help), is_required});
  return *this;
}

std::vector<std::string> Command::normalize_arguments(std::span<char* const> arguments) const {
  std::vector<std::string> result{""}, spellings;
  for (const Option& option : options_) spellings.append_range(option.spellings);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string argument = arguments[i];
    if (!is_flag_like(argument)) {
      result.push_back(argument);
      continue;
    }
    const auto find_option = [&](const std::string& spelling) {
      return std::ranges::find_if(options_, [&](const Option& candidate) {
        return std::ranges::contains(candidate.spellings, spelling);
      });
    };
    std::string flag = argument.substr(0, argument.find('='));
    auto option = find_option(flag);
    std::size_t value_offset = flag.size() + 1;
    if (option == options_.end()) {
      // A one-letter option can have its value attached, as in -f0. The argument is more probably a misspelt
      // option if it abbreviates one, or if the next argument could only be its value.
      option = find_option(argument.substr(0, 2));
      const bool is_misspelled =
          std::ranges::any_of(spellings,
                              [&](const std::string& spelling) { return spelling.starts_with(flag); }) ||
          (i + 1 < arguments.size() && !is_flag_like(arguments[i + 1]) &&
           std::ranges::none_of(options_, &Option::is_positional));
      if (option == options_.end() || option->is_flag() || is_misspelled)
        fail("unknown option {}; {}", flag, format_suggestion(flag, spellings));
      value_offset = 2;
      flag.resize(value_offset);
    }
    std::vector<std::string> values;
    if (flag != argument) values.push_back(argument.substr(value_offset));
    require(!option->is_flag() || values.empty(), "{} takes no value", flag);
    if (option->is_flag()) values.emplace_back("true");
    while (flag == argument && i + 1 < arguments.size() && !is_flag_like(arguments[i + 1]) &&
           (values.empty() || option->is_list())) {
      values.emplace_back(arguments[++i]);
    }
    require(!values.empty(), "{} needs a value", flag);
    for (const std::string& value : values)
      result.insert(result.end(), {"--" + make_option_key(option - options_.begin()), value});
  }
  return result;
}

void Command::parse_arguments(std::span<char* const> arguments) {
  cxxopts::Options parser("");
  std::vector<std::string> positional_keys;
  for (std::size_t i = 0; i < options_.size(); ++i) {
    if (options_[i].is_list()) {
      parser.add_options()(make_option_key(i), "", cxxopts::value<std::vector<std::string>>());
    } else {
      parser.add_options()(make_option_key(i), "", cxxopts::value<std::string>());
    }
    if (options_[i].is_positional()) positional_keys.push_back(make_option_key(i));
  }
  parser.parse_positional(positional_keys);
  const std::vector<std::string> normalized_arguments = normalize_arguments(arguments);
  std::vector<const char*> argv(normalized_arguments.size());
  std::ranges::transform(normalized_arguments, argv.begin(), &std::string::c_str);
  const cxxopts::ParseResult parse_result = parser.parse(static_cast<int>(argv.size()), argv.data());
  require(parse_result.unmatched().empty(), "unexpected argument {}",
          fmt::join(parse_result.unmatched(), " "));

  std::vector<std::string> missing_flags;
  for (std::size_t i = 0; i < options_.size(); ++i) {
    const Option& option = options_[i];
    if (parse_result.count(make_option_key(i)) == 0) {
      if (option.is_required) missing_flags.push_back(option.spellings[0]);
      continue;
    }
    const auto& option_value = parse_result[make_option_key(i)];
    const auto store_value = [&]<class T>(T* target) {
      if constexpr (kIsList<T>) {
        // All worker options (-np, -npfp) append to `worker_counts_`.
        if (option.target != Target(&worker_counts_)) target->clear();
        for (const std::string& text : option_value.as<std::vector<std::string>>())
          parse_value(*target, text);
      } else {
        parse_value(*target, option_value.as<std::string>());
      }
    };
    with_error_context(option.spellings[0], [&] { std::visit(store_value, option.target); });
  }
  require(missing_flags.empty() || is_help_requested_ || is_version_requested_, "missing {}",
          fmt::join(missing_flags, ", "));
}

void Command::print_help(const std::string& program_name) const {
  std::string usage = program_name, table;
  for (const Option& option : options_) {
    const std::string value = std::string(option.is_flag() || option.is_positional() ? "" : " VALUE") +
                              (option.is_list() ? "..." : "");
    if (option.is_required) usage += " " + option.spellings[0] + value;
    const std::string label = fmt::format("{}{}", fmt::join(option.spellings, ", "), value);
    table += fmt::format("  {:26}{}{}\n", label, label.size() < 26 ? "" : "\n" + std::string(28, ' '),
                         option.help);
  }
  fmt::print("usage: {} [OPTIONS]\n\n{}\n\n{}", usage, summary_, table);
}

}  // namespace nnunet
