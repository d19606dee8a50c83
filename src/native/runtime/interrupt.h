// Lets Ctrl-C end a long call.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

class Interrupt {
 public:
  static constexpr std::chrono::milliseconds interval{50};

  // `check` runs on the thread that makes this object, at most once an interval.
  Interrupt(bool (*check)(void*), void* context) : check_(check), context_(context) {}

  bool raised() const { return raised_; }

  bool poll() {
    if (!raised_ && std::this_thread::get_id() == caller_) {
      auto now = std::chrono::steady_clock::now();
      if (now >= due_) raised_ = check_(context_), due_ = now + interval;
    }
    return raised_;
  }

 private:
  bool (*check_)(void*);
  void* context_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point due_ = std::chrono::steady_clock::now() + interval;
  std::atomic<bool> raised_{false};
};
