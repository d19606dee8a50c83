#pragma once

#include <string>

// The CPUs' worth of time that this process's cgroups allow, rounded up, or 0 for no limit.
// /proc and /sys are looked for under `root`.
int cpu_quota(const std::string& root);
