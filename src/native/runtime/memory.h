#pragma once

#include <stddef.h>
#include <stdint.h>

// Working memory, aligned for any vector. Each thread keeps its last block of moderate size, so a
// repeated call neither allocates nor faults in pages.
class Scratch {
 public:
  // 0 bytes takes nothing.
  explicit Scratch(size_t bytes);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  void* data = nullptr;  // Null if memory ran out.

 private:
  size_t size_ = 0;
};

// Asks for huge pages, as NumPy does and PyTorch and XLA do not. Page faults dominate the time of a
// large result.
void advise_huge_pages(void* data, int64_t bytes);
