# The kernels for one instruction set, given its `name` and its compiler `flags`.
add_library(${name} OBJECT ../kernels.cc ../conditioning_pullback.cc ../predict_pullback.cc
            ../learning.cc ../filtering.cc ../scale_mixture.cc ../relevance_mixture.cc ../pooling.cc)
target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
target_compile_options(${name} PRIVATE ${flags})
