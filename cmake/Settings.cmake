# Compiler settings for every target.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The library finds the helper at ../bin, in the build tree as in an installation.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With relative paths, the wheel's build reuses the objects of the contributor's.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

add_compile_options(-Wall -Wextra $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>)
# GCC 12 warns falsely about std::string and std::optional at -O3.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# Logging a scalar is a dozen calls into shared libraries, and little else.
add_compile_options(-fno-plt)
add_compile_definitions(SUMMARYD_VERSION="${PROJECT_VERSION}")
add_link_options(LINKER:--as-needed)

if(SUMMARYD_SANITIZE)
  if(SUMMARYD_SANITIZE STREQUAL "address")
    set(sanitizers address,undefined)
    add_compile_options(-fsanitize=fuzzer-no-link)
  elseif(SUMMARYD_SANITIZE STREQUAL "thread")
    set(sanitizers thread)
  else()
    message(FATAL_ERROR "SUMMARYD_SANITIZE is \"${SUMMARYD_SANITIZE}\", not address or thread")
  endif()
  # Debian's Abseil and Protobuf are built with NDEBUG and no sanitizer; their headers must agree.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -DNDEBUG -DNDEBUG_SANITIZER")
  add_compile_options(-fsanitize=${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${sanitizers})
endif()
