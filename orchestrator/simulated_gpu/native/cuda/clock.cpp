// The simulated time.
//
// It is the machine's own until prices are on. From then on it leaves out the host's work for the simulation, and
// may jump over the host's waits for the device, so that a step of a minute can be simulated in a second.
#include <time.h>

#include <atomic>
#include <thread>

#include "simulator.h"

using namespace sim;

namespace {

// A sleep ends late by up to this, so the end of a wait is spun.
constexpr Seconds kOversleep = 150e-6;

std::atomic<Seconds> ahead_of_real_time = 0;
std::atomic<Seconds> waited = 0;
std::atomic<bool> skips_waits = false;

}  // namespace

namespace sim {

Seconds now() { return simulated_gpu_real_time() + ahead_of_real_time; }

void pass(Seconds duration) { ahead_of_real_time += duration; }

// Real CUDA spins for the whole wait. We sleep, since simulated ranks often outnumber the cores.
void sleep_until(Seconds moment) {
  Seconds began = now();
  if (moment <= began) return;
  if (skips_waits) {
    pass(moment - began);
  } else {
    Seconds asleep = moment - began - kOversleep;
    if (asleep > 0) std::this_thread::sleep_for(std::chrono::duration<double>(asleep));
    while (now() < moment) {
    }
  }
  waited += now() - began;
}

Seconds waited_seconds() { return waited; }

}  // namespace sim

extern "C" {

double simulated_gpu_real_time() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void simulated_gpu_discount_since(double began) {
  if (is_pricing()) pass(began - simulated_gpu_real_time());
}

void simulated_gpu_skip_waits(bool skip) { skips_waits = skip; }
}
