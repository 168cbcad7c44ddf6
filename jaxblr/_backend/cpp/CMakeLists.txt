cmake_minimum_required(VERSION 3.18)
project(jaxblr LANGUAGES CXX)

option(JAXBLR_STRICT "Treat warnings as errors" OFF)
option(JAXBLR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import jaxlib.version as v, os; print(v.__version__, os.path.dirname(v.__file__), sep=';', end='')"
  OUTPUT_VARIABLE jaxlib)
list(GET jaxlib 0 jaxlib_version)
list(GET jaxlib 1 jaxlib_folder)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
add_compile_options(-ftree-vectorize -fno-math-errno -ffp-contract=fast -Wall -Wextra -Wno-psabi)
# GCC would not unroll the loops of the fits whose sizes are constants.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>)
# Statements are not joined by commas.
add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wcomma>)
# Masks are combined with & and |, whether they are vectors or single booleans.
add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-bitwise-instead-of-logical>)
if(JAXBLR_STRICT)
  add_compile_options(-Werror)
endif()
if(JAXBLR_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include_directories(${PROJECT_SOURCE_DIR})
add_library(kernels MODULE runtime/binding.cc)
set_target_properties(kernels PROPERTIES PREFIX "" SUFFIX ".so")
target_include_directories(kernels SYSTEM PRIVATE ${jaxlib_folder}/include)
target_compile_definitions(kernels PRIVATE JAXLIB_VERSION="${jaxlib_version}")

# The kernels are compiled once for each instruction set. Keep these in ascending order: where two
# objects define the same function of the standard library, the linker takes the first.
# Each has a build folder of its own, since every pip install deletes the objects of the top one.
function(add_instruction_set name)
  set(flags ${ARGN})
  add_subdirectory(instruction_set ${name})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC would copy a call's arguments with instructions that are slow to start.
  set(copies $<$<CXX_COMPILER_ID:GNU>:-mstringop-strategy=libcall>)
  add_instruction_set(avx2 -mavx2 -mfma ${copies})
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma ${copies})
endif()

install(TARGETS kernels LIBRARY DESTINATION jaxblr/_backend)
