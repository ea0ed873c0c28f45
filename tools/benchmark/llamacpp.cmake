# Read at the start of llama.cpp's own project, to shorten its build.

set(LLAMA_BUILD_COMMON OFF)  # Only its programs use that library.

# The benchmark takes the argmax itself, and tokenises a few words at most, so these cost it no time.
set(unused llama-chat llama-grammar llama-model-saver llama-sampler llama-vocab unicode unicode-data)
list(TRANSFORM unused REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1.cpp")
cmake_language(DEFER CALL set_source_files_properties ${unused} DIRECTORY src PROPERTIES COMPILE_OPTIONS -O1)

# GCC 12 takes the stores that shape the AMX registers for dead ones, and llama.cpp then stops on an illegal instruction.
cmake_language(DEFER CALL set_source_files_properties ${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp
               DIRECTORY ggml/src PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
