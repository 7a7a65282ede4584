// Tests of pipelined stages, of exceptions in nested loops, and of error codes.
#include <thread>

#include "helpers/helpers.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

// Returns false after 5 seconds.
bool wait_until(const std::function<bool()>& condition) {
  for (const Stopwatch stopwatch; stopwatch.get_elapsed_seconds() < 5; std::this_thread::yield()) {
    if (condition()) return true;
  }
  return false;
}

TEST(RunPipelined, OverlapsStagesInOrderWithinLimit) {
  if (get_available_thread_count() < 2) GTEST_SKIP() << "needs 2 threads";
  std::atomic<Index> started_count = 0, finished_count = 0;
  const std::array<PipelineStage, 2> stages{
      [&](Index i) {
        EXPECT_EQ(started_count++, i);
        EXPECT_LT(i - finished_count, 2);
      },
      [&](Index i) {
        EXPECT_TRUE(wait_until([&] { return started_count > std::min<Index>(i + 1, 19); }));
        EXPECT_EQ(finished_count++, i);
      }};
  Context{.thread_count = 2}.run([&] { run_pipelined(20, 2, stages); });
  EXPECT_EQ(finished_count, 20);
}

TEST(RunPipelined, CompletesEarlierItemsAfterException) {
  for (const int thread_count : {1, 2}) {
    std::vector<Index> finished_items;
    const std::array<PipelineStage, 2> stages{[](Index i) { require(i < 3, "item {} failed", i); },
                                              [&](Index i) { finished_items.push_back(i); }};
    EXPECT_ERROR(Context{.thread_count = thread_count}.run([&] { run_pipelined(10, 3, stages); }),
                 "item 3 failed");
    EXPECT_THAT(finished_items, ElementsAre(0, 1, 2));
  }
}

// Otherwise cancelling one case would leave a concurrent case with uncomputed voxels, which it then saves.
TEST(ParallelFor, ExceptionDoesNotSkipLoopsInsideOtherIterations) {
  if (get_available_thread_count() < 2) GTEST_SKIP() << "needs 2 threads";
  std::atomic<bool> has_started = false, has_thrown = false;
  std::atomic<int> inner_count = 0;
  const auto run_iteration = [&](Index i) {
    if (i == 0) {
      EXPECT_TRUE(wait_until([&] { return has_started.load(); }));
      has_thrown = true;
      throw Cancelled();
    }
    has_started = true;
    EXPECT_TRUE(wait_until([&] { return has_thrown.load(); }));
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    parallel_for(100, [&](Index) { ++inner_count; });
  };
  EXPECT_THROW(Context{.thread_count = 2}.run([&] { parallel_for(2, run_iteration); }), Cancelled);
  EXPECT_EQ(inner_count, 100);
}

TEST(ErrorCodes, SurviveContextAndAggregation) {
  const auto get_code = [](const std::function<void()>& function) {
    try {
      with_error_context("subject", function);
    } catch (...) {
      return std::optional(get_current_error().get_code());
    }
    return std::optional<ErrorCode>();
  };
  const Context context{.memory_budget_bytes = 1};
  EXPECT_EQ(get_code([] { parse_json("{"); }), ErrorCode::invalid_input);
  EXPECT_EQ(get_code([] { parse_json(std::string(100000, '[')); }), ErrorCode::limit_exceeded);
  EXPECT_EQ(get_code([] { throw std::bad_alloc(); }), ErrorCode::limit_exceeded);
  EXPECT_EQ(get_code([] { throw Cancelled(); }), ErrorCode::cancelled);
  EXPECT_EQ(get_code([] { write_file("/dev/null/file", ""); }), ErrorCode::system);
  EXPECT_EQ(get_code([] { throw std::out_of_range("index"); }), ErrorCode::internal);
  EXPECT_EQ(get_code([&] {
              for_each_case({}, "Work", std::vector<std::string>{"a"}, 1,
                            [&](Index) { context.require_memory(2, "It"); });
            }),
            ErrorCode::limit_exceeded);
}

}  // namespace
}  // namespace nnunet
