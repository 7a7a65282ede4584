#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "formats/hash.h"
#include "helpers/helpers.h"
#include "outputs/staged_directory.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

std::string read_text(const fs::path& file) { return std::string(as_string_view(read_file(file))); }

void write_item(OutputDirectory& output, const std::string& item,
                const std::map<std::string, std::string>& files, const std::string& source = "") {
  output.write(
      item,
      [&](const fs::path& staging_directory) {
        for (const auto& [name, text] : files) write_file(staging_directory / name, text);
      },
      source);
}

TEST(Sha256, MatchesNistTestVectors) {
  const TemporaryDirectory directory;
  EXPECT_EQ(compute_sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  write_file(directory / "file", std::string(1'000'000, 'a'));
  EXPECT_EQ(compute_file_sha256(directory / "file"),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  EXPECT_ERROR(compute_file_sha256(directory / "missing"), "cannot read");
}

TEST(OutputDirectory, ReplacesOnlyUnmodifiedFilesOfTheSameProducer) {
  const TemporaryDirectory directory;
  const std::string latin1_name = "caf\xe9";
  const auto write_output = [&](const OutputPolicy& policy, const std::string& name,
                                const std::string& text) {
    OutputDirectory output(directory.get_path(), policy);
    write_item(output, name, {{name, text}});
  };
  write_output({"first"}, latin1_name, "1");
  write_output({"first"}, latin1_name, "2");
  EXPECT_ERROR(write_output({"second"}, latin1_name, "3"), "was not written by this command");
  write_output({"second"}, latin1_name, "2");  // identical content loses nothing
  write_file(directory / latin1_name, "4");
  EXPECT_ERROR(write_output({"first"}, latin1_name, "5"), "was modified after it was written");
  EXPECT_ERROR(write_output({"first", true, {directory / latin1_name}}, latin1_name, "5"), "is an input");
  EXPECT_EQ(read_text(directory / latin1_name), "4");
  write_output({"first", true}, latin1_name, "5");
  EXPECT_EQ(read_text(directory / latin1_name), "5");
  fs::create_directory(directory / "taken");
  EXPECT_ERROR(write_output({"first", true}, "taken", "1"), "is not a regular file");
}

TEST(OutputDirectory, RemovesOnlyTheStaleFilesOfAReplacedItem) {
  const TemporaryDirectory directory;
  OutputDirectory output(directory.get_path(), {"test"});
  write_item(output, "a", {{"a.mask", "1"}, {"a.side", "1"}, {"a.edited", "1"}, {"a_images/1", "1"}},
             "model 1");
  write_item(output, "b", {{"b.side", "1"}}, "model 1");
  write_file(directory / "a.edited", "by hand");
  write_item(output, "a", {{"a.mask", "1"}}, "model 1");
  EXPECT_THAT(list_directory(directory.get_path()),
              ElementsAre("a.edited", "a.mask", "a.side", "a_images", "b.side"));
  write_item(output, "a", {{"a.mask", "2"}}, "model 2");
  EXPECT_THAT(list_directory(directory.get_path()), ElementsAre("a.edited", "a.mask", "b.side"));
}

TEST(OutputRecord, IgnoresTruncatedLinesAndPathsOutsideDirectory) {
  const TemporaryDirectory directory;
  write_file(directory / "outside", "1");
  write_file(directory / "out/inside", "1");
  write_file(
      directory / "out/.nnunet-outputs.other",
      fmt::format(
          "[\"torn\n[\"../outside\",\"{0}\",\"test\",\"a\",\"\"]\n[\"inside\",\"{0}\",\"test\",\"a\",\"\"]",
          compute_sha256("1")));
  OutputDirectory(directory / "out", {"test"}).remove_stale_files("a");
  EXPECT_TRUE(fs::exists(directory / "outside"));
  EXPECT_FALSE(fs::exists(directory / "out/inside"));
}

TEST(OutputNames, RejectsDirectoryNameWithFileExtension) {
  for (const char* name : {"x.rtstruct", "g.stl", "mesh.3mf", "a/b.nii.zst"})
    EXPECT_ERROR(check_directory_name(name), "not supported");
  for (const char* name : {"masks", "run_v1.2", "step_0.5_mirrored", "g.stl/", ".hidden"})
    EXPECT_NO_THROW(check_directory_name(name)) << name;
}

TEST(StagedDirectory, KeepsOldVersionUntilCommitAndPreservesUnownedFiles) {
  const TemporaryDirectory directory;
  const auto build_directory = [&](const std::string& name, bool should_commit) {
    StagedDirectory staged_directory(directory / "results", {"test"});
    write_file(staged_directory.get_staging_directory() / name, name);
    if (should_commit) staged_directory.commit();
  };
  build_directory("first", true);
  write_file(directory / "results/notes/todo.txt", "mine");
  build_directory("second", false);
  EXPECT_THAT(list_directory(directory / "results"), ElementsAre("first", "notes"));
  build_directory("second", true);
  EXPECT_THAT(list_directory(directory / "results"), ElementsAre("notes", "second"));
  EXPECT_EQ(read_text(directory / "results/notes/todo.txt"), "mine");
  EXPECT_EQ(std::distance(fs::directory_iterator(directory.get_path()), {}), 1);
}

TEST(DirectoryLock, IsSharedOnlyByDifferentSlotsOfOneGroup) {
  const TemporaryDirectory directory;
  const auto acquire_lock = [&](const LockScope& scope) {
    const DirectoryLock second_lock(directory / "new", "busy", scope);
  };
  {
    const DirectoryLock first_lock(directory / "new", "busy", {.group = "job", .slot = "0"});
    acquire_lock({.group = "job", .slot = "1"});
    acquire_lock({.resource = "other"});
    EXPECT_ERROR(acquire_lock({.group = "job", .slot = "0"}), "busy");
    EXPECT_ERROR(acquire_lock({.group = "another job", .slot = "1"}), "busy");
    EXPECT_ERROR(acquire_lock({}), "busy");
  }
  EXPECT_FALSE(fs::exists(directory / "new"));
}

// Makes flock fail in this process, as it does on some cluster file systems.
bool disable_flock() {
  std::array<sock_filter, 4> program{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{program.size(), program.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

TEST(DirectoryLock, WorksWithoutFlockAndIsReleasedOnProcessExit) {
  enum Outcome : std::uint8_t { acquired, rejected, unsupported };
  const TemporaryDirectory directory;
  // The child exits without releasing the lock, as a killed process does.
  const auto lock_in_child = [&] {
    const pid_t child_pid = fork();
    if (child_pid == 0) {
      if (!disable_flock()) _exit(unsupported);
      try {
        const DirectoryLock lock(directory.get_path(), "busy");
        _exit(acquired);
      } catch (const Error&) {
        _exit(rejected);
      }
    }
    int status = 0;
    waitpid(child_pid, &status, 0);
    return WEXITSTATUS(status);
  };
  const int first_outcome = lock_in_child();
  if (first_outcome == unsupported) GTEST_SKIP() << "this kernel has no seccomp filters";
  EXPECT_EQ(first_outcome, acquired);
  EXPECT_EQ(lock_in_child(), acquired);
  const DirectoryLock parent_lock(directory.get_path(), "busy");
  EXPECT_EQ(lock_in_child(), rejected);
}

}  // namespace
}  // namespace nnunet
