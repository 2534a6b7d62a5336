cmake_minimum_required(VERSION 3.18...3.31)
project(anygemm LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "anygemm's CPU kernels use GNU vector extensions; build with GCC or Clang")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(launcher src/anygemm/native/launcher)
set(native src/anygemm/cpu/native)
nanobind_add_module(_native NOMINSIZE FREE_THREADED
  ${launcher}/calls.cpp ${launcher}/launches.cpp ${launcher}/module.cpp ${launcher}/signature.cpp ${launcher}/views.cpp
  ${launcher}/xla.cpp
  ${native}/bindings.cpp ${native}/convert.cpp ${native}/decode.cpp ${native}/dispatch.cpp ${native}/encode.cpp
  ${native}/epilogue.cpp ${native}/groups.cpp ${native}/nest.cpp ${native}/pack.cpp ${native}/pool.cpp
  ${native}/residue_bindings.cpp ${native}/residues.cpp
  ${native}/scales.cpp ${native}/search.cpp ${native}/small.cpp ${native}/kernels/portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The contract rounds each step of the epilogue by itself; kernels ask for their fused multiply-adds by name.
# Buffers of bytes are read as whichever type a kernel takes.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
# GCC 12 warns about the deliberately undefined vectors in its own AVX-512 headers.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)

# Sanitizers' checks make optimized kernels slow to compile.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set(kernel_flags -O1)
endif()

# Only a kernel file gets its instruction set's flags, and dispatch.cpp checks the processor before using it.
# A set that the compiler or the target lacks is left out.
function(add_kernels name macro)
  string(TOUPPER "ANYGEMM_${name}" definition)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("#if !(${macro})\n#error\n#endif\nint main() {}" ${definition})
  if(${definition})
    target_sources(_native PRIVATE ${native}/kernels/${name}.cpp)
    set_source_files_properties(${native}/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN};${kernel_flags}")
    set_property(SOURCE ${native}/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${definition})
  endif()
endfunction()

set(avx2 -mavx2 -mfma -mf16c -mpopcnt)
set(avx512 ${avx2} -mbmi2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
add_kernels(avx2 "__x86_64__ && __AVX2__" ${avx2})
add_kernels(avx_vnni "__x86_64__ && __AVXVNNI__" ${avx2} -mavxvnni)
add_kernels(avx512_vnni "__x86_64__ && __AVX512VNNI__" ${avx512})
add_kernels(avx512 "__x86_64__ && __AVX512VNNI__" ${avx512} -mavx512vpopcntdq -mavx512vbmi)
add_kernels(avx512_bf16 "__x86_64__ && __AVX512BF16__" ${avx512} -mavx512bf16)
add_kernels(amx "__x86_64__ && __linux__" ${avx512} -mamx-tile -mamx-int8 -mamx-bf16)
add_kernels(neon "__aarch64__ && __ARM_FEATURE_DOTPROD" -march=armv8.2-a+dotprod)
add_kernels(i8mm "__aarch64__ && __ARM_FEATURE_MATMUL_INT8" -march=armv8.2-a+dotprod+i8mm)

# A search's own loops are compiled once for each width of vector.
target_sources(_native PRIVATE ${native}/search_bindings.cpp ${native}/kernels/search_portable.cpp)
if(ANYGEMM_AVX512)
  target_sources(_native PRIVATE ${native}/kernels/search_avx2.cpp ${native}/kernels/search_avx512.cpp)
  set_source_files_properties(${native}/kernels/search_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(${native}/kernels/search_avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mprefer-vector-width=512")
  set_source_files_properties(${native}/search_bindings.cpp PROPERTIES COMPILE_DEFINITIONS ANYGEMM_WIDE_SEARCH)
endif()

install(TARGETS _native LIBRARY DESTINATION anygemm/native)
