# Trims llama-cpp-python's build to what the tests and benchmarks load. CMake reads this file
# inside llama.cpp's project, which is the only place where the package's choices can be undone.
set(LLAMA_BUILD_COMMON OFF)
# AVX2 on x86. A native build uses AMX where the CPU lists it, which virtual machines may forbid.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
endif()
# The arithmetic is in ggml, which keeps -O3.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
cmake_language(DEFER CALL target_precompile_headers llama PRIVATE
    <algorithm> <functional> <map> <memory> <set> <sstream> <string> <unordered_map> <vector>)
