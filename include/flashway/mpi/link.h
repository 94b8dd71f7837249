// All of the ring's messages.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <tuple>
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

/// The first `size` bytes of memory that a message may have to keep alive.
struct Payload {
  std::shared_ptr<std::vector<std::byte>> memory;
  std::size_t size;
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
    int level = 0;
    int is_main = 0;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    require(is_main != 0 || level >= MPI_THREAD_SERIALIZED,
            "the call comes from another thread than the one that started MPI; expected "
            "MPI_THREAD_SERIALIZED or more for that");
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

  ~Link() {
    // Messages are still under way only after an error. Waiting for them could hang, and MPI may
    // yet use their memory, so that is never freed.
    for (Messages& messages : messages_) {
      if (messages.requests.empty()) continue;
      for (MPI_Request& request : messages.requests) {
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
      }
      std::ignore = messages.owners.release();
    }
    MPI_Comm_free(&communicator_);
  }

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// The rank whose shard this one holds after `steps` steps.
  int origin(int steps) const { return (rank_ + ranks_ - steps % ranks_) % ranks_; }

  void start(Channel channel, const Payload& outgoing, const Payload& incoming) {
    Messages& messages = messages_[channel];
    *messages.owners = {outgoing, incoming};
    const auto in_pieces = [&](const Payload& payload, auto post, int peer) {
      for (std::size_t at = 0; at < payload.size; at += longest_message) {
        check_mpi(post(payload.memory->data() + at,
                       static_cast<int>(std::min(longest_message, payload.size - at)), MPI_BYTE,
                       peer, channel, communicator_,
                       &messages.requests.emplace_back(MPI_REQUEST_NULL)));
      }
    };
    in_pieces(incoming, MPI_Irecv, origin(1));
    in_pieces(outgoing, MPI_Isend, (rank_ + 1) % ranks_);
  }

  /// Most MPI libraries move a long message only while they are being called.
  void poll() {
    for (auto& [requests, owners] : messages_) {
      if (requests.empty()) continue;
      int done = 0;
      check_mpi(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done,
                            MPI_STATUSES_IGNORE));
      if (done != 0) requests.clear();
    }
  }

  void finish(Channel channel) {
    std::vector<MPI_Request>& requests = messages_[channel].requests;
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
  struct Messages {
    std::vector<MPI_Request> requests;
    std::unique_ptr<std::array<Payload, 2>> owners = std::make_unique<std::array<Payload, 2>>();
  };

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int ranks_ = 1;
  std::array<Messages, 2> messages_;
  std::exception_ptr failure_;
  std::array<char, 512> message_{};
};

}  // namespace flashway::detail
