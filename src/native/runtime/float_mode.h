// PyTorch and XLA can leave a thread flushing subnormals to 0, and new threads inherit the mode.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Compilers move
// arithmetic past a change of mode, so do the work in a function that is not inlined.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  DefaultFloatMode() : saved_(get()) {
    if (unusual()) set(standard);
  }
  ~DefaultFloatMode() {
    if (unusual()) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t standard = 0x1f80, status_bits = 0x3f;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#else
  static constexpr uint64_t standard = 0, status_bits = 0;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  bool unusual() const { return (saved_ & ~status_bits) != standard; }

  uint64_t saved_;
#else
  DefaultFloatMode() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};
