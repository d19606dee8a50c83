// Running numbered pieces of work on several threads.
#pragma once

class Interrupt;

constexpr int most_pieces = 256;

struct Work {
  void (*run_piece)(void* context, int piece);
  void* context;
  int pieces;
};

struct Threads {
  int count;
  // Borrows the process's OpenMP threads if it has any: they spin after their own work, and would
  // take the cores from a second pool.
  bool openmp;
  Interrupt* interrupt;  // May be null.
};

// The CPUs that this thread may use, capped by the cgroup's quota and by OMP_NUM_THREADS.
int default_thread_count();

// Returns when every piece is done. Each runs in the default floating-point mode.
void run_on_threads(const Work& work, const Threads& threads);

// Whether the user has asked to stop. Long work calls this every millisecond or so.
bool interrupted(const Threads& threads);
