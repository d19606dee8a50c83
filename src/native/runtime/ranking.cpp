#include "runtime/ranking.h"

#include <algorithm>

void sort_by_rank(Entry* entries, int64_t size) {
  std::sort(entries, entries + size, [](const Entry& a, const Entry& b) {
    return a.logit != b.logit ? a.logit > b.logit : a.index < b.index;
  });
}
