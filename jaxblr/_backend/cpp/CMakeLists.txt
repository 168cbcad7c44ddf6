cmake_minimum_required(VERSION 3.18)

# The kernels need GCC's vector extensions, which Microsoft's compiler lacks. The installers of LLVM
# and of Visual Studio's clang leave them off the PATH.
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  file(GLOB studios "$ENV{ProgramFiles}/Microsoft Visual Studio/*/*/VC/Tools/Llvm/x64/bin"
       "$ENV{ProgramFiles} (x86)/Microsoft Visual Studio/*/*/VC/Tools/Llvm/x64/bin")
  find_program(CMAKE_CXX_COMPILER NAMES clang++ g++ PATHS "$ENV{ProgramFiles}/LLVM/bin" ${studios})
endif()
project(jaxblr LANGUAGES CXX)
if(MSVC)
  message(FATAL_ERROR "jaxblr's kernels need clang++ or g++, not cl or clang-cl. Install Visual "
                      "Studio's C++ Clang tools or MinGW-w64, and leave CXX unset.")
endif()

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
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)  # another package may have loaded an older DLL
set(CMAKE_CXX_FLAGS_RELEASE -O2)
add_compile_options(-ftree-vectorize -fno-math-errno -ffp-contract=fast -Wall -Wextra -Wno-psabi)
# GCC would not unroll the loops of the fits whose sizes are constants.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>)
# Statements are not joined by commas.
add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wcomma>)
# Masks are combined with & and |, whether they are vectors or single booleans.
add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-bitwise-instead-of-logical>)
if(APPLE)
  add_compile_definitions(_REENTRANT)  # for lgamma_r
elseif(MINGW)
  # Python does not look for the compiler's own libraries on the PATH.
  add_link_options(-static)
  # GCC moves vectors to the stack as if it had aligned that for them, which on Windows it has not.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move,-mbig-obj>)
endif()
if(JAXBLR_STRICT)
  add_compile_options(-Werror)
endif()
if(JAXBLR_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include_directories(${PROJECT_SOURCE_DIR})
add_library(kernels MODULE runtime/binding.cc)
# Python's import system finds the library, so it is named as an extension module is.
set_target_properties(kernels PROPERTIES PREFIX "" SUFFIX ".so")
if(WIN32)
  set_target_properties(kernels PROPERTIES SUFFIX ".pyd")
endif()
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
