// An advisory lock on a directory that also holds on file systems without flock.
#pragma once

#include <thread>

#include "platform/files.h"

namespace nnunet {

// The default scope is exclusive. Two holders coexist if their `resource` differs, or if they have the same
// non-empty `group` and different slots.
struct LockScope {
  std::string resource;  // a part of the directory that is locked independently of the rest
  std::string group;
  std::string slot;            // empty: different from every other slot
  double timeout_seconds = 0;  // how long to wait for a conflicting holder
};

// Each holder owns a hidden marker file in the directory. The marker of a dead process is ignored. Liveness
// is tested with flock; if that is unsupported, by PID; and for a holder on another host, by a heartbeat that
// updates the marker's modification time.
class DirectoryLock {
 public:
  // Creates the directory if needed. If another holder conflicts, throws an error that ends in
  // `conflict_message`.
  DirectoryLock(const fs::path& directory, std::string_view conflict_message, const LockScope& scope = {});
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();  // also removes the directory if the constructor created it and it is still empty

 private:
  void create_marker();
  void remove_marker();

  fs::path directory_, marker_path_;
  bool has_created_directory_ = false;
  int descriptor_ = -1;
  std::jthread heartbeat_thread_;
};

}  // namespace nnunet
