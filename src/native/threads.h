// Running numbered pieces of work on several threads.
#pragma once

constexpr int most_pieces = 256;

struct Work {
  void (*run_piece)(void* context, int piece);
  void* context;
  int pieces;
};

// The CPUs that this thread may use, capped by OMP_NUM_THREADS.
int default_thread_count();

// Returns when every piece is done. `with_openmp` borrows the process's OpenMP threads if it has
// any: they spin after their own work, and would take the cores from a second pool.
void run_on_threads(const Work& work, int threads, bool with_openmp);
