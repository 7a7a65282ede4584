// The Communicator implementation on Open MPI. Only the thread that created it may call it, and an MPI error
// aborts the job.
#include <mpi.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "distributed/launch.h"
#include "platform/plugin.h"
#include "platform/system.h"

namespace nnunet {
namespace {

// Polls, and sleeps after 1 second. MPI_Waitall spins, and a rank may wait hours while another trains a fold.
void wait_for_requests(std::span<MPI_Request> requests) {
  const Stopwatch stopwatch;
  for (int is_complete = 0;;) {
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &is_complete, MPI_STATUSES_IGNORE);
    if (is_complete != 0) return;
    if (stopwatch.get_elapsed_seconds() > 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    } else {
      std::this_thread::yield();
    }
  }
}

class MpiCommunicator : public Communicator {
 public:
  explicit MpiCommunicator(int& cpu_sharer_count) {
    // Slurm offers MUNGE first. conda-forge's PMIx lacks it, and would warn on every rank.
    if (get_environment_variable("PMIX_MCA_psec").empty())
      set_environment_variable("PMIX_MCA_psec", "^munge");
    int provided_thread_level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided_thread_level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    MPI_Comm node_communicator = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node_communicator);
    MPI_Comm_rank(node_communicator, &local_rank);
    MPI_Comm_size(node_communicator, &local_rank_count);
    const CpuAffinity local_affinity = get_cpu_affinity();
    std::vector<CpuAffinity> node_affinities(local_rank_count);
    MPI_Allgather(&local_affinity, sizeof local_affinity, MPI_BYTE, node_affinities.data(),
                  sizeof local_affinity, MPI_BYTE, node_communicator);
    cpu_sharer_count = static_cast<int>(std::ranges::count(node_affinities, local_affinity));
    MPI_Comm_free(&node_communicator);
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator() override {
    all_reduce_or(false);
    MPI_Finalize();
  }

  void all_reduce(std::span<double> values) const final {
    std::vector<MPI_Request> request(1);
    MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_SUM,
                   MPI_COMM_WORLD, request.data());
    wait_for_requests(request);
  }

  // Non-blocking reductions progress only inside MPI calls, so each call also tests the pending requests.
  void start_all_reduce(std::span<float> values) const override {
    if (!values.empty())
      MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                     MPI_COMM_WORLD, &pending_requests_.emplace_back());
    int is_complete = 0;
    MPI_Testall(static_cast<int>(pending_requests_.size()), pending_requests_.data(), &is_complete,
                MPI_STATUSES_IGNORE);
  }

  void wait_all_reduces() const override {
    wait_for_requests(pending_requests_);
    pending_requests_.clear();
  }

  void broadcast(std::string& text) const override {
    double length = is_root() ? static_cast<double>(text.size()) : 0;
    all_reduce({&length, 1});
    text.resize(static_cast<std::size_t>(length));
    MPI_Bcast(text.data(), static_cast<int>(text.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  }

  void abort(int status) const override { MPI_Abort(MPI_COMM_WORLD, status); }

 private:
  mutable std::vector<MPI_Request> pending_requests_;
};

std::unique_ptr<Communicator> create_communicator(int& cpu_sharer_count) {
  return std::make_unique<MpiCommunicator>(cpu_sharer_count);
}

// Returns the mpirun that was installed with the loaded libmpi, regardless of PATH.
std::string get_launcher_path() {
  return find_library_path(reinterpret_cast<void*>(&MPI_Init)).parent_path().parent_path() / "bin/mpirun";
}

}  // namespace

NNUNET_PLUGIN(mpi, MpiPluginTable){create_communicator, get_launcher_path};

}  // namespace nnunet
