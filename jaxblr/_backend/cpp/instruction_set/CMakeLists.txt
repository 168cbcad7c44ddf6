# The kernels for one instruction set, given its `name` and its compiler `flags`.
file(GLOB sources CONFIGURE_DEPENDS ../linalg/*.cc ../model/*.cc ../learning/*.cc)
add_library(${name} OBJECT ../runtime/kernels.cc ${sources})
target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
target_compile_options(${name} PRIVATE ${flags})
