#include "base/error.h"

#include <algorithm>
#include <system_error>
#include <vector>

namespace nnunet {

Error get_current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const Cancelled& exception) {
    return Error(exception.what(), ErrorCode::cancelled);
  } catch (const std::bad_alloc&) {
    return Error("out of memory", ErrorCode::limit_exceeded);
  } catch (const std::system_error& exception) {
    return Error(exception.what(), ErrorCode::system);
  } catch (const std::logic_error& exception) {
    return Error(exception.what(), ErrorCode::internal);
  } catch (const std::exception& exception) {
    return Error(exception.what());  // from a file parser, such as ITK's or yaml-cpp's
  } catch (...) {
    return Error("an exception of an unknown type was thrown", ErrorCode::internal);
  }
}

void throw_error(ErrorCode code, fmt::string_view message, fmt::format_args arguments) {
  throw Error(fmt::vformat(message, arguments), code);
}

void fail_if_any(std::span<const Error> errors, std::string_view heading) {
  constexpr std::size_t kMaxShownCount = 50;
  if (errors.empty()) return;
  std::string message = fmt::format("{}:", heading);
  for (const Error& error : errors.first(std::min(errors.size(), kMaxShownCount)))
    message += fmt::format("\n  {}", error.what());
  if (errors.size() > kMaxShownCount)
    message += fmt::format("\n  and {} more", errors.size() - kMaxShownCount);
  throw Error(message, std::ranges::max(errors, {}, &Error::get_code).get_code());
}

void fail_if_any(std::span<const std::string> problems, std::string_view heading) {
  fail_if_any(std::vector<Error>(problems.begin(), problems.end()), heading);
}

}  // namespace nnunet
