# Builds the truncation handlers that this machine has compilers for. Run it through pip.
cmake_minimum_required(VERSION 3.23...3.31)
project(jaxmcts LANGUAGES NONE)
option(JAXMCTS_CUDA "Build the CUDA handler where nvcc is found" ON)

foreach(package games training)
  if(NOT EXISTS "${PROJECT_SOURCE_DIR}/jaxmcts/${package}/__init__.py")
    message(FATAL_ERROR
      "jaxmcts/${package} must be a symlink to ../${package}, and this copy has no symlinks. "
      "Clone it again with `git clone -c core.symlinks=true`.")
  endif()
endforeach()

# The libraries get a package of their own, so that a checkout which shadows an install finds them.
set(destination _jaxmcts_native)
file(WRITE "${PROJECT_BINARY_DIR}/__init__.py" "\"\"\"The compiled handlers of jaxmcts.\"\"\"\n")
install(FILES "${PROJECT_BINARY_DIR}/__init__.py" DESTINATION ${destination})

if(SKBUILD_STATE STREQUAL "editable")
  # A plain path entry, so that files can be added and renamed without a reinstall.
  file(WRITE "${PROJECT_BINARY_DIR}/jaxmcts.pth" "${PROJECT_SOURCE_DIR}\n")
  install(FILES "${PROJECT_BINARY_DIR}/jaxmcts.pth" DESTINATION .)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither GCC nor Clang: truncate_actions will run in pure JAX.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib
  COMMAND_ERROR_IS_FATAL ANY)

function(add_handler platform)
  add_library(${platform} MODULE ${ARGN})
  target_include_directories(${platform} SYSTEM PRIVATE "${jaxlib}/include")
  set_target_properties(${platform} PROPERTIES
    PREFIX "" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  install(TARGETS ${platform} LIBRARY DESTINATION ${destination})
endfunction()

add_handler(cpu jaxmcts/native/cpu_handler.cc)

if(JAXMCTS_CUDA)
  check_language(CUDA)
endif()
if(JAXMCTS_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
  add_handler(cuda jaxmcts/native/cuda_handler.cc jaxmcts/native/cuda_kernel.cu)
  set_target_properties(cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
endif()
