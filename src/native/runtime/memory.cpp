#include "runtime/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include <utility>

namespace {

#if defined(LOGITKIT_SMALL_CODE)
constexpr size_t most_kept = 0;  // A larger block would hide an overrun from AddressSanitizer.
#else
constexpr size_t most_kept = 8 << 20;
#endif

struct Block {
  void* data = nullptr;
  size_t size = 0;
  ~Block() { free(data); }
};

thread_local Block kept;

}  // namespace

Scratch::Scratch(size_t bytes) {
  if (bytes == 0) return;
  if (bytes <= kept.size) {
    std::swap(data, kept.data);
    std::swap(size_, kept.size);
  } else if (posix_memalign(&data, 64, bytes) == 0) {
    size_ = bytes;
  }
}

Scratch::~Scratch() {
  if (!data) return;
  if (size_ <= most_kept && size_ > kept.size) {
    std::swap(data, kept.data);
    kept.size = size_;
  }
  free(data);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t page = 1 << 21;
  if (bytes < int64_t(2 * page)) return;
  uintptr_t start = (uintptr_t(data) + page - 1) & -page, stop = (uintptr_t(data) + bytes) & -page;
  madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}
