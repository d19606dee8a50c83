cmake_minimum_required(VERSION 3.18...3.30)
project(logitkit LANGUAGES CXX)

option(LOGITKIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(LOGITKIT_INSTRUCTION_SETS "baseline;avx2;avx512" CACHE STRING
    "The instruction sets to build kernels for. Only baseline runs on every CPU.")

# scikit-build-core names the stable ABI's component when the wheel is to use it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
# Fused multiply-adds are written out, so that a row's bits do not depend on the inliner.
set(flags -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  # `a & b ? c : d` is how vectors select.
  list(APPEND flags -Wno-bitwise-conditional-parentheses)
endif()
if(LOGITKIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # AddressSanitizer finds what these checks would, and they make the build several times longer.
  set(overlapping -fno-sanitize=null,object-size,pointer-overflow,vptr)
  list(APPEND flags ${sanitizers} ${overlapping} -Og -DLOGITKIT_SMALL_CODE)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND flags --param=asan-instrumentation-with-call-threshold=0)
  endif()
  add_link_options(${sanitizers})
else()
  list(APPEND flags -O2)
  # Interleaves the long chains of neighbouring vectors, which GCC does not do on x86 by itself.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(scheduling -fschedule-insns -fsched-pressure)
  endif()
endif()

# nanobind ignores STABLE_ABI and FREE_THREADED where this Python has no such thing.
nanobind_add_module(_native NOMINSIZE STABLE_ABI FREE_THREADED
  bindings/arrays.cpp bindings/module.cpp bindings/xla.cpp
  runtime/call.cpp runtime/cpu_quota.cpp runtime/instruction_sets.cpp runtime/memory.cpp
  runtime/ranking.cpp runtime/threads.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Each source file in kernels/ is a family of kernels, and is compiled for each instruction set.
file(GLOB families CONFIGURE_DEPENDS kernels/*.cpp)
foreach(source ${families})
  get_filename_component(family ${source} NAME_WE)
  set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS LOGITKIT_FAMILY=${family})
  string(APPEND each_family " F(${family}, set)")
endforeach()
file(CONFIGURE OUTPUT families.h CONTENT "#define EACH_FAMILY(F, set)${each_family}\n")
target_include_directories(_native PRIVATE ${PROJECT_BINARY_DIR})

function(add_instruction_set name)
  if(name IN_LIST LOGITKIT_INSTRUCTION_SETS)
    add_library(${name} OBJECT ${families})
    target_compile_options(${name} PRIVATE ${flags} ${ARGN})
    target_compile_definitions(${name} PRIVATE LOGITKIT_SET=${name})
    string(TOUPPER ${name} upper)
    target_compile_definitions(_native PRIVATE LOGITKIT_HAS_${upper})
    target_link_libraries(_native PRIVATE ${name})
  endif()
endfunction()

# The compiler knows the target, which on macOS need not be the host.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" LOGITKIT_X86_64)

# runtime/instruction_sets.cpp asks the CPU for each of these flags.
add_instruction_set(baseline)
if(LOGITKIT_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2} ${scheduling})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl ${scheduling})
endif()

install(TARGETS _native LIBRARY DESTINATION logitkit)
