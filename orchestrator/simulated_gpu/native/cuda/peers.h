// The connections between the ranks of one communicator, which are processes of one machine.
#pragma once

#include <string>
#include <vector>

#include "simulator.h"

namespace sim {

struct Message {
  Seconds ready_at = 0;  // When the sender's stream reaches the collective.
  std::string bytes;
};

// Every method throws std::runtime_error if a peer has gone.
class Peers {
 public:
  // Blocks until all `size` ranks that know this name have come.
  Peers(const std::string& name, int rank, int size);

  void send(int peer, const Message& message);
  Message receive(int peer);
  // Gives this message to every rank, and returns the messages of all, in the order of their ranks.
  std::vector<Message> exchange(const Message& message);
  // Ends the connections, which also wakes whoever waits on them.
  void hang_up();

  const std::string name;
  const int rank;
  const int size;

 private:
  std::vector<int> sockets_;  // By rank.
};

}  // namespace sim
