#include "runtime/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>

#include "runtime/cpu_quota.h"
#include "runtime/float_mode.h"
#include "runtime/interrupt.h"

namespace {

struct Job {
  const Work& work;
  int threads;
  std::atomic<int> joined{0};
  std::atomic<bool> taken[most_pieces] = {};

  // Each thread starts far from the others, so that it walks adjacent rows and faults in its own
  // pages. It then takes what is left, so nobody waits for a thread that has not started.
  void take_part() {
    DefaultFloatMode mode;
    int start = joined++ % threads * work.pieces / threads;
    for (int offset = 0; offset < work.pieces; offset++) {
      int piece = (start + offset) % work.pieces;
      if (!taken[piece].exchange(true)) work.run_piece(work.context, piece);
    }
  }
};

// Waking a sleeping thread takes longer than many calls do.
template <class Done>
void spin_briefly(Done done) {
  auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class Pool {
 public:
  void run(Job& job, Interrupt* interrupt) {
    // When another call has the pool, the cores are busy anyway.
    if (busy_.exchange(true)) return job.take_part();
    grow(job.threads - 1);
    {
      std::lock_guard lock(mutex_);
      job_ = &job;
      places_ = job.threads - 1;
    }
    for (int helper = 1; helper < job.threads; helper++) posted_.notify_one();
    job.take_part();
    {
      std::lock_guard lock(mutex_);
      places_ = 0;
    }
    spin_briefly([&] { return working_ == 0; });
    while (!finishes_within(Interrupt::interval)) {
      if (interrupt) interrupt->poll();
    }
    busy_ = false;
  }

 private:
  bool finishes_within(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, time, [&] { return working_ == 0; });
  }

  void grow(int workers) {
    try {
      for (; workers_ < workers; workers_++) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // The threads that exist do all of the work.
    }
  }

  void serve() {
    for (;;) {
      spin_briefly([&] { return places_ > 0; });
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return places_ > 0; });
      places_--;
      working_++;
      Job* job = job_;
      lock.unlock();
      job->take_part();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  std::atomic<int> places_{0}, working_{0};
  int workers_ = 0;
};

// Never freed, since its threads outlive static destructors. A forked child has none of the
// parent's threads, OpenMP's included, and starts a pool of its own.
Pool* pool = new Pool;
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = new Pool;
  forked = true;
});

int allowed_cpus() {
#if defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0)
    return CPU_COUNT(&allowed);
#endif
  return int(std::thread::hardware_concurrency());
}

const int quota = cpu_quota("");

}  // namespace

int default_thread_count() {
  int count = allowed_cpus();
  const char* setting = std::getenv("OMP_NUM_THREADS");
  for (int limit : {quota, setting ? std::atoi(setting) : 0}) {
    if (limit > 0) count = std::min(count, limit);
  }
  return std::max(1, count);
}

void run_on_threads(const Work& work, const Threads& threads) {
  Job job{work, std::min(threads.count, work.pieces)};
  if (job.threads <= 1) return job.take_part();
  if (threads.openmp && !forked) {
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    auto take_part = [](void* job) { static_cast<Job*>(job)->take_part(); };
    if (parallel) return parallel(take_part, &job, threads.count, 0);
  }
  pool->run(job, threads.interrupt);
}

bool interrupted(const Threads& threads) { return threads.interrupt && threads.interrupt->poll(); }
