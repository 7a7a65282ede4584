#include <sys/resource.h>

#include <csignal>

#include "base/statistics.h"
#include "helpers/helpers.h"
#include "platform/directory_lock.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

TEST(Json, PreservesKeyOrderAndUnquotedNaN) {
  const TemporaryDirectory directory;
  write_json(directory / "a.json", {{"z", NAN}, {"a", "NaN"}, {"m", nullptr}});
  EXPECT_EQ(as_string_view(read_file(directory / "a.json")),
            "{\n    \"z\": NaN,\n    \"a\": \"NaN\",\n    \"m\": null\n}\n");
  EXPECT_EQ(read_json(directory / "a.json").dump(), R"({"z":null,"a":"NaN","m":null})");
}

TEST(Json, AcceptsByteOrderMarkCrlfAndComments) {
  EXPECT_EQ(parse_json("\xef\xbb\xbf{\r\n// a \"note\r\n\"a\": 1}\r\n"), Json({{"a", 1}}));
}

TEST(Json, ReportsCauseOfInvalidInput) {
  for (const char* text : {"[1e54]", "[2.5]", "[4294967296]"})
    EXPECT_THROW(parse_json(text).get<std::vector<int>>(), Json::type_error) << text;
  EXPECT_ERROR(parse_json("{\n\"a\": 1,\n}"), "line 3");
  EXPECT_ERROR(parse_json(R"({"a": 1, "a": 2})"), "appears twice");
  EXPECT_ERROR(parse_json(std::string(100000, '[')), "nested");
  EXPECT_ERROR(get_json_field<int>({{"n", 2.5}}, "n"), "\"n\" cannot be 2.5");
  EXPECT_ERROR(get_extra_fields({{kExtraKey, {{"format", kFormatVersion + 1}}}}), "later release");
}

TEST(Files, FailedWritePreservesExistingFile) {
  const TemporaryDirectory directory;
  write_file(directory / "file", "old");
  rlimit original_limit{};
  getrlimit(RLIMIT_FSIZE, &original_limit);
  const rlimit reduced_limit{100, original_limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &reduced_limit);
  EXPECT_ERROR(write_file(directory / "file", std::string(1000, 'x')), "cannot write");
  setrlimit(RLIMIT_FSIZE, &original_limit);
  EXPECT_EQ(as_string_view(read_file(directory / "file")), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(directory.get_path()), {}), 1);
}

TEST(Files, RejectsPathTraversalInNames) {
  for (const char* name : {"../x", "/x", "a/b", "..", ""})
    EXPECT_ERROR(validate_path_component(name), "cannot be used");
  EXPECT_EQ(validate_path_component("case 1.2"), "case 1.2");
}

TEST(Files, RejectsSecondLockOnDirectory) {
  const TemporaryDirectory directory;
  const DirectoryLock first_lock(directory.get_path(), "busy");
  EXPECT_ERROR(const DirectoryLock second_lock(directory.get_path(), "busy"), "busy");
}

TEST(Random, PermutationMatchesNumPy) {
  EXPECT_THAT(compute_numpy_permutation(12345, 12), ElementsAre(8, 0, 3, 7, 11, 10, 6, 9, 4, 1, 5, 2));
}

TEST(Statistics, MatchesNumPy) {
  EXPECT_EQ(round_to_even(2.5), 2);
  EXPECT_EQ(round_to_even(3.5), 4);
  EXPECT_DOUBLE_EQ(compute_percentile({4, 1, 2, 3}, 10), 1.3);
  EXPECT_DOUBLE_EQ(compute_nan_mean(std::array<double, 3>{1, NAN, 3}), 2);
}

TEST(ForEachCase, ContinuesAfterErrorAndReportsAllFailures) {
  const std::vector<std::string> case_names{"a", "b", "c", "d"};
  std::atomic<int> completed_count = 0;
  const auto process_case = [&](Index i) {
    require(i % 2 == 1, "broken");
    ++completed_count;
  };
  EXPECT_ERROR(for_each_case({}, "Work", case_names, 1, process_case),
               "2 of 4 cases:\n  a: broken\n  c: broken");
  EXPECT_EQ(completed_count, 2);
}

TEST(ForEachCase, LimitsConcurrencyToMemoryBudget) {
  const std::vector<std::string> case_names(200, "case");
  const Context context{.thread_count = 4, .memory_budget_bytes = 150};
  std::atomic<int> running_count = 0, overlap_count = 0;
  const auto process_case = [&](Index) {
    if (++running_count > 1) ++overlap_count;
    for (const Stopwatch stopwatch; stopwatch.get_elapsed_seconds() < 1e-4;) {
    }
    --running_count;
  };
  context.run([&] { for_each_case(context, "Work", case_names, 100, process_case); });
  EXPECT_EQ(overlap_count, 0);
  EXPECT_ERROR(for_each_case(context, "Work", case_names, 200, process_case), "needs about");
}

}  // namespace
}  // namespace nnunet
