// Sorting gains nothing from vectors, so it is compiled once.
#pragma once

#include <stdint.h>

struct Entry {
  double logit;  // Never NaN.
  int64_t index;
};

// The largest logit first, and the lower index first among equals.
void sort_by_rank(Entry* entries, int64_t size);
