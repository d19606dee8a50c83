#include "runtime/cpu_quota.h"

#include <algorithm>
#include <climits>
#include <cstdio>

namespace {

// Empty if there is no such file.
std::string read_file(const std::string& path) {
  std::string text;
  if (std::FILE* file = std::fopen(path.c_str(), "re")) {
    char buffer[1024];
    while (size_t size = std::fread(buffer, 1, sizeof buffer, file)) text.append(buffer, size);
    std::fclose(file);
  }
  return text;
}

// A quota is "max" in cgroup v2, and -1 in v1, where there is none.
int quota_of_group(const std::string& directory, bool v2) {
  std::string text = v2 ? read_file(directory + "/cpu.max")
                        : read_file(directory + "/cpu.cfs_quota_us") + " " +
                              read_file(directory + "/cpu.cfs_period_us");
  long long quota, period;
  if (std::sscanf(text.c_str(), "%lld %lld", &quota, &period) != 2 || quota <= 0 || period <= 0)
    return INT_MAX;
  return int(std::min<long long>((quota - 1) / period + 1, INT_MAX));
}

// Every ancestor's quota binds. A container may see its own group at the top of the mount.
int quota_up_from(const std::string& mount, std::string group, bool v2) {
  int least = quota_of_group(mount, v2);
  for (size_t slash; (slash = group.rfind('/')) != group.npos; group.resize(slash))
    least = std::min(least, quota_of_group(mount + group, v2));
  return least;
}

}  // namespace

int cpu_quota(const std::string& root) {
  std::string groups = read_file(root + "/proc/self/cgroup"), mounts = root + "/sys/fs/cgroup";
  int least = INT_MAX;
  // Each line is "number:controllers:group". That of cgroup v2 names no controllers.
  for (size_t start = 0, stop; start < groups.size(); start = stop + 1) {
    stop = std::min(groups.find('\n', start), groups.size());
    size_t first = groups.find(':', start), second = groups.find(':', first + 1);
    if (first >= stop || second >= stop) continue;
    std::string controllers = groups.substr(first + 1, second - first - 1);
    std::string group = groups.substr(second + 1, stop - second - 1);
    if (controllers.empty()) {
      least = std::min(least, quota_up_from(mounts, group, true));
    } else if (("," + controllers + ",").find(",cpu,") != controllers.npos) {
      least = std::min({least, quota_up_from(mounts + "/" + controllers, group, false),
                        quota_up_from(mounts + "/cpu", group, false)});
    }
  }
  return least == INT_MAX ? 0 : least;
}
