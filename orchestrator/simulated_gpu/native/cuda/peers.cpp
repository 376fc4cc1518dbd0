// Ranks talk over Unix sockets with abstract names. Those leave no file behind, and tell when a peer dies.
#include "peers.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <stdexcept>

namespace sim {
namespace {

constexpr int kConnectTimeoutSeconds = 600;  // As torch waits for NCCL.
constexpr int kRetryMicroseconds = 2000;

struct Header {
  Seconds ready_at;
  size_t bytes;
};

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address = {AF_UNIX, {}};
  // A name is abstract if its first byte is zero.
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "simulated-nccl-%s-%d", name.c_str(), rank);
  return address;
}

int new_socket() {
  int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  require(descriptor >= 0, "cannot open a socket");
  return descriptor;
}

int listen_at(const sockaddr_un& address, int peers) {
  int listener = new_socket();
  bool bound = bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  require(bound && listen(listener, peers) == 0, "cannot listen for the other ranks");
  return listener;
}

int connect_to(const sockaddr_un& address) {
  int connection = new_socket();
  Seconds deadline = now() + kConnectTimeoutSeconds;
  while (connect(connection, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    bool may_yet_come = errno == ECONNREFUSED || errno == EINTR;
    require(may_yet_come && now() < deadline, "cannot reach a rank. All must run on one machine");
    usleep(kRetryMicroseconds);
  }
  return connection;
}

int accept_from(int listener) {
  pollfd waiting = {listener, POLLIN, 0};
  int ready;
  do {
    ready = poll(&waiting, 1, kConnectTimeoutSeconds * 1000);
  } while (ready < 0 && errno == EINTR);
  require(ready > 0, "a rank never came. All must run on one machine");
  return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
}

void write_all(int connection, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t written = ::send(connection, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (written < 0 && errno == EINTR) continue;
    require(written > 0, "remote process exited");
    done += written;
  }
}

void read_all(int connection, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t received = recv(connection, static_cast<char*>(data) + done, bytes - done, 0);
    if (received < 0 && errno == EINTR) continue;
    require(received > 0, "remote process exited");
    done += received;
  }
}

}  // namespace

// Each rank calls those below it, and is called by those above.
Peers::Peers(const std::string& name, int rank, int size) : name(name), rank(rank), size(size), sockets_(size, -1) {
  int listener = listen_at(address_of(name, rank), size);
  for (int peer = 0; peer < rank; peer++) {
    sockets_[peer] = connect_to(address_of(name, peer));
    write_all(sockets_[peer], &rank, sizeof rank);
  }
  for (int callers = rank + 1; callers < size; callers++) {
    int connection = accept_from(listener);
    int peer;
    read_all(connection, &peer, sizeof peer);
    sockets_.at(peer) = connection;
  }
  close(listener);
}

void Peers::send(int peer, const Message& message) {
  Header header = {message.ready_at, message.bytes.size()};
  write_all(sockets_.at(peer), &header, sizeof header);
  write_all(sockets_.at(peer), message.bytes.data(), header.bytes);
}

Message Peers::receive(int peer) {
  Header header;
  read_all(sockets_.at(peer), &header, sizeof header);
  require(header.bytes <= kMaxRealBytes, "a rank sent a damaged message");
  Message message = {header.ready_at, std::string(header.bytes, '\0')};
  read_all(sockets_.at(peer), message.bytes.data(), header.bytes);
  return message;
}

// All ranks take the pairs in the same order, and the lower of a pair speaks first. So full buffers never deadlock.
std::vector<Message> Peers::exchange(const Message& message) {
  std::vector<Message> messages(size);
  messages[rank] = message;
  for (int peer = 0; peer < size; peer++) {
    if (rank < peer) send(peer, message);
    if (rank != peer) messages[peer] = receive(peer);
    if (rank > peer) send(peer, message);
  }
  return messages;
}

void Peers::hang_up() {
  for (int& connection : sockets_) {
    if (connection < 0) continue;
    shutdown(connection, SHUT_RDWR);
    close(connection);
    connection = -1;
  }
}

}  // namespace sim
