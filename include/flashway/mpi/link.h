// All of the ring's messages.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "flashway/index.h"

namespace flashway::detail {

/// MPI counts in int, so longer messages go in pieces. Tests lower it.
inline std::size_t longest_message = std::size_t{1} << 30;

/// Only reached if the user has told MPI to return its errors.
inline void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error(std::string("flashway: MPI failed: ") + text.data());
}

/// A value that all ranks have to give alike.
struct Setting {
  const char* name;
  std::uint64_t value;
};

class Link {
 public:
  /// A send to the next rank and a receive from the previous one.
  enum Channel { keys, gradients };

  /// Works on a duplicate of `communicator`, so that no message can meet one of the user's.
  explicit Link(MPI_Comm communicator) {
    int initialized = 0;
    int finalized = 0;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    require(initialized != 0 && finalized == 0,
            "MPI is not running; expected a call between MPI_Init and MPI_Finalize");
    require(communicator != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
    int joins_two_groups = 0;
    check_mpi(MPI_Comm_test_inter(communicator, &joins_two_groups));
    require(joins_two_groups == 0, "the communicator is an intercommunicator; expected one group");
    check_mpi(MPI_Comm_dup(communicator, &communicator_));
    check_mpi(MPI_Comm_rank(communicator_, &rank_));
    check_mpi(MPI_Comm_size(communicator_, &ranks_));
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { MPI_Comm_free(&communicator_); }

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// The rank whose shard this one holds after `steps` steps.
  int origin(int steps) const { return (rank_ + ranks_ - steps % ranks_) % ranks_; }

  void start(Channel channel, std::span<const std::byte> outgoing, std::span<std::byte> incoming) {
    std::vector<MPI_Request>& requests = requests_[channel];
    const auto piece = [](auto bytes, std::size_t at) {
      return static_cast<int>(std::min(longest_message, bytes.size() - at));
    };
    for (std::size_t at = 0; at < incoming.size(); at += longest_message) {
      check_mpi(MPI_Irecv(&incoming[at], piece(incoming, at), MPI_BYTE, origin(1), channel,
                          communicator_, &requests.emplace_back()));
    }
    for (std::size_t at = 0; at < outgoing.size(); at += longest_message) {
      check_mpi(MPI_Isend(&outgoing[at], piece(outgoing, at), MPI_BYTE, (rank_ + 1) % ranks_,
                          channel, communicator_, &requests.emplace_back()));
    }
  }

  /// Most MPI libraries move a long message only while they are being called.
  void poll() {
    for (std::vector<MPI_Request>& requests : requests_) {
      if (requests.empty()) continue;
      int done = 0;
      check_mpi(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done,
                            MPI_STATUSES_IGNORE));
      if (done != 0) requests.clear();
    }
  }

  void finish(Channel channel) {
    std::vector<MPI_Request>& requests = requests_[channel];
    check_mpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
    requests.clear();
  }

  /// Runs `work`, unless some has failed on this rank. A failure waits for share_failure(), so that
  /// this rank goes on passing messages and no other hangs.
  template <class Work>
  void attempt(const Work& work) {
    if (failure_) return;
    try {
      work();
    } catch (const std::exception& error) {
      failure_ = std::current_exception();
      std::string_view(error.what()).copy(message_.data(), message_.size() - 1);
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  /// Throws on every rank if any has failed: there its own exception, and elsewhere an Error.
  void share_failure() {
    int first = failure_ ? rank_ : ranks_;
    check_mpi(MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, communicator_));
    if (first == ranks_) return;
    check_mpi(MPI_Bcast(message_.data(), static_cast<int>(message_.size()), MPI_CHAR, first,
                        communicator_));
    if (failure_) std::rethrow_exception(failure_);
    refuse("rank ", first, " failed: ", message_.data());
  }

  /// Throws on every rank unless all give the same values.
  template <std::size_t Count>
  void require_alike(const std::array<Setting, Count>& settings) {
    // Each bit that is 1 on any rank, then each that is 0.
    std::array<std::uint64_t, 2 * Count> any{};
    for (std::size_t i = 0; i < Count; ++i) {
      any[i] = settings[i].value;
      any[Count + i] = ~settings[i].value;
    }
    check_mpi(
        MPI_Allreduce(MPI_IN_PLACE, any.data(), 2 * Count, MPI_UINT64_T, MPI_BOR, communicator_));
    for (std::size_t i = 0; i < Count; ++i) {
      require((any[i] & any[Count + i]) == 0, "the ranks differ in ", settings[i].name,
              "; expected the same on all");
    }
  }

  void sum(std::span<float> values) {
    const std::size_t most = longest_message / sizeof(float);
    for (std::size_t at = 0; at < values.size(); at += most) {
      check_mpi(MPI_Allreduce(MPI_IN_PLACE, &values[at],
                              static_cast<int>(std::min(most, values.size() - at)), MPI_FLOAT,
                              MPI_SUM, communicator_));
    }
  }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int ranks_ = 1;
  std::array<std::vector<MPI_Request>, 2> requests_;
  std::exception_ptr failure_;
  std::array<char, 512> message_{};
};

}  // namespace flashway::detail
