// NCCL, between real processes that each have one simulated GPU.
//
// In a collective the ranks tell each other when their streams will reach it. It begins at the latest
// of those moments, and lasts as long as a ring would. Small buffers travel along, and are really reduced.
// So the host waits until every rank has queued the collective, though not until it has run.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <stdexcept>

#include "peers.h"
#include "reduction.h"

using namespace sim;

namespace {

enum Result { kSuccess = 0, kInvalidUsage = 5, kRemoteError = 6 };

constexpr Seconds kLatency = 10e-6;
constexpr int kNoColor = -1;
// Operations from this number on are made by ncclRedOpCreatePreMulSum.
constexpr int kFirstScaledSum = 5;

struct UniqueId {
  char text[128];
};

struct Communicator {
  Communicator(const std::string& name, int rank, int size) : peers(name, rank, size) {}
  Peers peers;
  int splits = 0;
  std::vector<double> scales;  // Of the scaled sums.
};

// A send or a receive. Inside a group they wait for its end, and then run in an order that cannot deadlock.
struct Transfer {
  Communicator* communicator;
  int peer;
  bool sends;
  void* buffer;
  size_t bytes;
  cudaStream_t stream;
};

thread_local int group_depth = 0;
thread_local std::vector<Transfer> transfers;
thread_local char last_error[256];

// Runs the body of one of NCCL's functions, and turns an exception into its result.
Result guarded(const std::function<void()>& body) {
  try {
    body();
    return kSuccess;
  } catch (const std::exception& error) {
    snprintf(last_error, sizeof last_error, "%s", error.what());
    return kRemoteError;
  }
}

bool is_real(size_t bytes) { return bytes <= kMaxRealBytes && !simulated_gpu_is_capturing(); }

Message message_of(const void* buffer, size_t bytes, cudaStream_t stream) {
  Message message = {ready_at(stream), {}};
  if (buffer && is_real(bytes)) message.bytes.assign(static_cast<const char*>(buffer), bytes);
  return message;
}

Seconds link_seconds(double bytes) { return kLatency + bytes / machine().link_bytes_per_s; }

// Meets the other ranks, and queues a collective that passes `ring_bytes` round the ring once.
// Returns every rank's buffer, or none where they are too large to be real.
std::vector<Message> meet(Communicator* communicator, const void* buffer, size_t bytes, double ring_bytes,
                          cudaStream_t stream) {
  Peers& peers = communicator->peers;
  std::vector<Message> messages = peers.exchange(message_of(buffer, bytes, stream));
  Seconds all_ready_at = 0;
  for (const Message& message : messages) {
    if (message.bytes.size() != messages[0].bytes.size()) throw std::runtime_error("the ranks' sizes differ");
    all_ready_at = std::max(all_ready_at, message.ready_at);
  }
  enqueue(stream, link_seconds(ring_bytes * (peers.size - 1) / peers.size), all_ready_at);
  if (!is_real(bytes)) messages.clear();
  return messages;
}

// Reduces `count` elements of every message, from the byte at `offset` on.
void reduce_messages(Communicator* communicator, const std::vector<Message>& messages, size_t offset, size_t count,
                     DataType type, int operation, void* result) {
  if (messages.empty()) return;
  std::vector<const char*> arrays;
  for (const Message& message : messages) arrays.push_back(message.bytes.data() + offset);
  if (operation < kFirstScaledSum) {
    reduce(arrays, count, type, static_cast<Operation>(operation), 1, result);
  } else {
    reduce(arrays, count, type, Operation::kSum, communicator->scales.at(operation - kFirstScaledSum), result);
  }
}

// Lays `bytes` of every message, from `offset` on, one after another.
void concatenate(const std::vector<Message>& messages, size_t offset, size_t bytes, void* result) {
  for (size_t rank = 0; rank < messages.size(); rank++) {
    memcpy(static_cast<char*>(result) + rank * bytes, messages[rank].bytes.data() + offset, bytes);
  }
}

void run_transfers() {
  std::vector<Transfer> due;
  due.swap(transfers);
  // As in Peers::exchange: peer by peer, and the lower rank of a pair sends first.
  auto turn = [](const Transfer& transfer) {
    bool speaks_first = transfer.communicator->peers.rank <= transfer.peer;
    return std::make_pair(transfer.peer, transfer.sends != speaks_first);
  };
  std::stable_sort(due.begin(), due.end(), [&](auto& left, auto& right) { return turn(left) < turn(right); });

  std::vector<Message> to_myself;
  for (const Transfer& transfer : due) {
    Peers& peers = transfer.communicator->peers;
    bool is_local = transfer.peer == peers.rank;
    Message message;
    if (transfer.sends) {
      message = message_of(transfer.buffer, transfer.bytes, transfer.stream);
      is_local ? to_myself.push_back(message) : peers.send(transfer.peer, message);
    } else {
      message = is_local ? to_myself.at(0) : peers.receive(transfer.peer);
      if (is_local) to_myself.erase(to_myself.begin());
      message.bytes.copy(static_cast<char*>(transfer.buffer), transfer.bytes);
    }
    enqueue(transfer.stream, link_seconds(transfer.bytes), message.ready_at);
  }
}

Result add_transfer(const Transfer& transfer) {
  transfers.push_back(transfer);
  return group_depth ? kSuccess : guarded(run_transfers);
}

// Returns the communicator of the ranks that gave this color, ordered by their keys.
Communicator* split(Communicator* parent, int color, int key) {
  int choice[2] = {color, key};
  Message mine = {0, std::string(reinterpret_cast<char*>(choice), sizeof choice)};
  std::vector<Message> choices = parent->peers.exchange(mine);
  int number = parent->splits++;
  if (color == kNoColor) return nullptr;

  int rank = 0;
  int size = 0;
  for (int peer = 0; peer < parent->peers.size; peer++) {
    choices[peer].bytes.copy(reinterpret_cast<char*>(choice), sizeof choice);
    if (choice[0] != color) continue;
    size++;
    if (std::make_pair(choice[1], peer) < std::make_pair(key, parent->peers.rank)) rank++;
  }
  std::string lineage = parent->peers.name + "/" + std::to_string(number) + "/" + std::to_string(color);
  return new Communicator(std::to_string(std::hash<std::string>()(lineage)), rank, size);
}

}  // namespace

extern "C" {

// Communicators

Result ncclGetVersion(int* version) {
  *version = NCCL_VERSION;
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == kRemoteError ? "remote process exited or there was a network error"
                                : "not supported on the simulated GPU";
}

const char* ncclGetLastError(Communicator*) { return last_error; }

Result ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->text, sizeof id->text, "%08x%08x", random(), random());
  return kSuccess;
}

Result ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
  if (start()) return kInvalidUsage;
  return guarded([&] { *communicator = new Communicator(id.text, rank, size); });
}

Result ncclCommInitRankConfig(Communicator** communicator, int size, UniqueId id, int rank) {
  return ncclCommInitRank(communicator, size, id, rank);
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** child) {
  return guarded([&] { *child = split(parent, color, key); });
}

// The communicator is not freed, since another thread may be waiting in it.
Result ncclCommDestroy(Communicator* communicator) {
  if (communicator) communicator->peers.hang_up();
  return kSuccess;
}

Result ncclCommAbort(Communicator* communicator) { return ncclCommDestroy(communicator); }

Result ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->peers.size;
  return kSuccess;
}

Result ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->peers.rank;
  return kSuccess;
}

Result ncclCommGetAsyncError(Communicator*, Result* result) {
  *result = kSuccess;
  return kSuccess;
}

// The ranks are taken to give the same scale.
Result ncclRedOpCreatePreMulSum(int* operation, void* scale, DataType type, int, Communicator* communicator) {
  *operation = kFirstScaledSum + communicator->scales.size();
  return guarded([&] { communicator->scales.push_back(read_element(scale, 0, type)); });
}

// Collectives

Result ncclAllReduce(const void* input, void* output, size_t count, DataType type, int operation,
                     Communicator* communicator, cudaStream_t stream) {
  return guarded([&] {
    size_t bytes = count * width_of(type);
    auto messages = meet(communicator, input, bytes, 2.0 * bytes, stream);
    reduce_messages(communicator, messages, 0, count, type, operation, output);
  });
}

Result ncclReduce(const void* input, void* output, size_t count, DataType type, int operation, int root,
                  Communicator* communicator, cudaStream_t stream) {
  return guarded([&] {
    size_t bytes = count * width_of(type);
    auto messages = meet(communicator, input, bytes, bytes, stream);
    if (communicator->peers.rank == root) reduce_messages(communicator, messages, 0, count, type, operation, output);
  });
}

Result ncclReduceScatter(const void* input, void* output, size_t count, DataType type, int operation,
                         Communicator* communicator, cudaStream_t stream) {
  return guarded([&] {
    size_t shard_bytes = count * width_of(type);
    size_t bytes = shard_bytes * communicator->peers.size;
    auto messages = meet(communicator, input, bytes, bytes, stream);
    reduce_messages(communicator, messages, shard_bytes * communicator->peers.rank, count, type, operation, output);
  });
}

Result ncclAllGather(const void* input, void* output, size_t count, DataType type, Communicator* communicator,
                     cudaStream_t stream) {
  return guarded([&] {
    size_t bytes = count * width_of(type);
    concatenate(meet(communicator, input, bytes, bytes * communicator->peers.size, stream), 0, bytes, output);
  });
}

Result ncclAlltoAll(const void* input, void* output, size_t count, DataType type, Communicator* communicator,
                    cudaStream_t stream) {
  return guarded([&] {
    size_t shard_bytes = count * width_of(type);
    size_t bytes = shard_bytes * communicator->peers.size;
    auto messages = meet(communicator, input, bytes, bytes, stream);
    concatenate(messages, shard_bytes * communicator->peers.rank, shard_bytes, output);
  });
}

Result ncclBroadcast(const void* input, void* output, size_t count, DataType type, int root,
                     Communicator* communicator, cudaStream_t stream) {
  return guarded([&] {
    size_t bytes = count * width_of(type);
    // Only the root need have an input.
    auto messages = meet(communicator, communicator->peers.rank == root ? input : output, bytes, bytes, stream);
    if (!messages.empty()) messages.at(root).bytes.copy(static_cast<char*>(output), bytes);
  });
}

Result ncclBcast(void* buffer, size_t count, DataType type, int root, Communicator* communicator, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

// Sends and receives

Result ncclSend(void* buffer, size_t count, DataType type, int peer, Communicator* communicator, cudaStream_t stream) {
  return add_transfer({communicator, peer, true, buffer, count * width_of(type), stream});
}

Result ncclRecv(void* buffer, size_t count, DataType type, int peer, Communicator* communicator, cudaStream_t stream) {
  return add_transfer({communicator, peer, false, buffer, count * width_of(type), stream});
}

Result ncclGroupStart() {
  group_depth++;
  return kSuccess;
}

Result ncclGroupEnd() {
  group_depth--;
  return group_depth ? kSuccess : guarded(run_transfers);
}
}

DOES_NOTHING(ncclCommFinalize)
DOES_NOTHING(ncclCommRegister)
DOES_NOTHING(ncclCommDeregister)
DOES_NOTHING(ncclRedOpDestroy)
