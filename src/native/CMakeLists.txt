cmake_minimum_required(VERSION 3.18)
project(logitkit LANGUAGES CXX)

option(LOGITKIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-adds are written out, so that a row's bits do not depend on the inliner.
set(flags -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(LOGITKIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND flags ${sanitizers} -O1 -DLOGITKIT_SMALL_CODE)
  add_link_options(${sanitizers})
else()
  list(APPEND flags -O2)
  # Interleaves the long chains of neighbouring vectors, which GCC does not do on x86 by itself.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(scheduling -fschedule-insns -fsched-pressure)
  endif()
endif()

nanobind_add_module(_native NOMINSIZE module.cpp operands.cpp schedule.cpp threads.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_options(${name} PRIVATE ${flags} ${ARGN})
  target_compile_definitions(${name} PRIVATE LOGITKIT_KERNELS=${name}_kernels)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c ${scheduling})
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c ${scheduling})
endif()

install(TARGETS _native LIBRARY DESTINATION logitkit)
