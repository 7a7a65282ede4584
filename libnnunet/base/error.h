// The library's exception types and the helpers that throw them. Messages are for users: they name the file
// and the cause.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace nnunet {

// The values equal those of nnunet_error_code in nnunet/nnunet.h.
enum class ErrorCode : std::uint8_t {
  invalid_input = 1,  // a file, image or option is malformed, inconsistent or unsupported
  limit_exceeded,     // the input is past a stated limit or a memory or time budget
  cancelled,
  system,    // the disk, the network, the GPU or the installation failed
  internal,  // a fault in this library
};

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ErrorCode code = ErrorCode::invalid_input)
      : std::runtime_error(message), code_(code) {}

  ErrorCode get_code() const { return code_; }

 private:
  ErrorCode code_;
};

// Thrown on cancellation. It is not an Error, so code that skips a failed case does not catch it.
class Cancelled : public std::exception {
 public:
  const char* what() const noexcept override { return "cancelled"; }
};

// Converts the exception that is being handled. Those of other libraries are classified by type.
Error get_current_error();

[[noreturn]] void throw_error(ErrorCode code, fmt::string_view message, fmt::format_args arguments);

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> message, Args&&... args) {
  throw_error(code, message.get(), fmt::make_format_args(args...));
}

template <class... Args>
void require(bool condition, ErrorCode code, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw_error(code, message.get(), fmt::make_format_args(args...));
}

// Without a code, both throw ErrorCode::invalid_input.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw_error(ErrorCode::invalid_input, message.get(), fmt::make_format_args(args...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw_error(ErrorCode::invalid_input, message.get(), fmt::make_format_args(args...));
}

// Unless the list is empty, throws an Error with `heading` and the first 50 entries. Its code is the highest
// among `errors`.
void fail_if_any(std::span<const Error> errors, std::string_view heading);
void fail_if_any(std::span<const std::string> problems, std::string_view heading);

// Calls `function`, and prefixes the message of any error from it with "`subject`: " (a file, case or key).
template <class Function>
decltype(auto) with_error_context(std::string_view subject, Function&& function) {
  try {
    return std::forward<Function>(function)();
  } catch (const Cancelled&) {
    throw;
  } catch (const std::exception&) {
    const Error error = get_current_error();
    fail(error.get_code(), "{}: {}", subject, error.what());
  }
}

}  // namespace nnunet
