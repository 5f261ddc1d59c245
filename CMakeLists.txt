# Sources are found by glob: a new file needs no entry here.
cmake_minimum_required(VERSION 3.20)

file(STRINGS include/weft/core.h version REGEX "^#define WEFT_VERSION_")
list(TRANSFORM version REPLACE "^.* " "")
list(JOIN version "." version)
project(Weft VERSION ${version} LANGUAGES C)

option(WEFT_WERROR "Make warnings errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined or thread")

set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(NOT CMAKE_BUILD_TYPE)
    add_compile_options(-g -O2)
endif()
# A fused multiply-add would make the bits of a reduction depend on the compiler and the processor.
add_compile_options(-Wall -Wextra $<$<BOOL:${WEFT_WERROR}>:-Werror> -fno-strict-aliasing
                    -ffp-contract=off -fno-plt)
add_compile_definitions(_GNU_SOURCE)
if(WEFT_SANITIZE)
    add_compile_options(-O1 -fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${WEFT_SANITIZE})
endif()

# pip installs no system package, so it names in one line those that are missing.
if(SKBUILD)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env NO_FETCH=1 sh scripts/packages build
                    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} ERROR_VARIABLE missing)
    if(missing MATCHES "^Weft needs[^\n]*")
        message(FATAL_ERROR " ${CMAKE_MATCH_0}")
    endif()
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LINKED REQUIRED IMPORTED_TARGET libsodium inih)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
# Loaded at run time, so only the headers are used.
pkg_check_modules(LOADED REQUIRED hwloc)
set(system_libraries PkgConfig::LINKED Threads::Threads ${CMAKE_DL_LIBS} m)

# ---- The library: compiled once, linked twice ----

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/frontend/[^/]+/[^/]+$")
add_library(weft_objects OBJECT ${sources})
target_compile_options(weft_objects PRIVATE -fPIC -fvisibility=hidden -fno-semantic-interposition)
target_include_directories(weft_objects PRIVATE include src)
target_include_directories(weft_objects SYSTEM PRIVATE ${LOADED_INCLUDE_DIRS})
target_link_libraries(weft_objects PRIVATE ${system_libraries})

include(cmake/kernels.cmake)

add_library(weft SHARED $<TARGET_OBJECTS:weft_objects>)
add_library(weft_static STATIC $<TARGET_OBJECTS:weft_objects>)
foreach(library weft weft_static)
    target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(${library} PRIVATE ${system_libraries})
endforeach()
set_target_properties(weft PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(weft_static PROPERTIES OUTPUT_NAME weft)
# The service thread and the fork handlers must outlive a dlclose().
target_link_options(weft PRIVATE LINKER:-z,nodelete)

# ---- The tool and the examples, on the shared library ----

file(GLOB sources CONFIGURE_DEPENDS tools/weft/*.c)
if(sources)
    add_executable(weft_tool ${sources} src/topology/topology.c)
    target_include_directories(weft_tool PRIVATE src) # for that file, and for frontend/used.h
    target_include_directories(weft_tool SYSTEM PRIVATE ${LOADED_INCLUDE_DIRS})
    target_link_libraries(weft_tool PRIVATE weft PkgConfig::JANSSON Threads::Threads m
                          ${CMAKE_DL_LIBS})
    set_target_properties(weft_tool PROPERTIES OUTPUT_NAME weft RUNTIME_OUTPUT_DIRECTORY bin)
endif()

file(GLOB sources CONFIGURE_DEPENDS examples/*.c)
foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_executable(example_${name} ${source})
    target_link_libraries(example_${name} PRIVATE weft Threads::Threads m ${CMAKE_DL_LIBS})
    set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name}
                          RUNTIME_OUTPUT_DIRECTORY examples)
endforeach()

include(cmake/install.cmake)
include(cmake/frontends.cmake)
include(cmake/python.cmake)

pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka QUIET)
option(WEFT_TESTS "Define the tests' targets, which need cmocka" ${CMOCKA_FOUND})
if(WEFT_TESTS)
    enable_testing()
    include(cmake/tests.cmake)
endif()
