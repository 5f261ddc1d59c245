# One target for each program in a folder of tests, built into the same folder of the build. AREA is
# the folder's path with _ for /, such as proto_rma:
#   test_NAME.c      target AREA_test_NAME, a quick suite
#   slow_NAME.c      target AREA_slow_NAME, a slow suite
#   programs/NAME.c  target AREA_NAME, for the folder's suites to start
# The other files of a folder, AREA_helpers, are linked into its suites and into those of its
# subfolders, and the files of support and sim into all suites. The suites of a front end link its
# objects.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(test_base INTERFACE)
target_include_directories(test_base INTERFACE src tests ${LOADED_INCLUDE_DIRS})
target_compile_definitions(test_base INTERFACE BUILD_DIR="${PROJECT_BINARY_DIR}"
                           SOURCE_DIR="${PROJECT_SOURCE_DIR}" BUILD_COMPILER="${CMAKE_C_COMPILER}"
                           BUILD_SANITIZE="${WEFT_SANITIZE}")
target_link_libraries(test_base INTERFACE weft_static PkgConfig::CMOCKA PkgConfig::JANSSON
                      ${system_libraries})

# Tests ask for absurd sizes on purpose, and start threads in the children of threaded processes.
set(sanitizer_options ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
    TSAN_OPTIONS=allocator_may_return_null=1:halt_on_error=1:die_after_fork=0:atexit_sleep_ms=0)

add_custom_target(quick_tests)
add_custom_target(slow_tests)
add_custom_target(gpu_tests)

# A library of the files in these folders that are not suites. It may have none.
function(add_helpers target)
    list(TRANSFORM ARGN REPLACE "(.+)" "tests/\\1/*.c")
    file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
    list(FILTER sources EXCLUDE REGEX "/(test|slow)_[^/]*$")
    if(sources)
        add_library(${target} STATIC EXCLUDE_FROM_ALL ${sources})
        set_target_properties(${target} PROPERTIES ARCHIVE_OUTPUT_DIRECTORY tests)
    else()
        add_library(${target} INTERFACE)
    endif()
endfunction()

function(add_test_program target source folder)
    cmake_path(GET source STEM name)
    add_executable(${target} EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${target} PRIVATE ${ARGN} test_support)
    set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${folder})
endfunction()

function(add_area folder)
    string(REPLACE / _ area ${folder})
    cmake_path(GET folder FILENAME leaf)
    cmake_path(GET folder PARENT_PATH parent)
    if(parent STREQUAL "frontend" AND leaf IN_LIST frontends_left_out)
        add_test(NAME ${folder}/left_out COMMAND printf
                 "[  REASON  ] Left out: %s\\n[  SKIPPED ] 1 test\\n" "${${leaf}_need}")
        set_tests_properties(${folder}/left_out PROPERTIES LABELS quick SKIP_REGULAR_EXPRESSION .)
        return()
    endif()
    if(parent STREQUAL "frontend" AND TARGET ${leaf}_objects)
        set(objects ${leaf}_objects)
    endif()
    add_helpers(${area}_helpers ${folder})
    get_target_property(type ${area}_helpers TYPE)
    if(type STREQUAL STATIC_LIBRARY)
        target_link_libraries(${area}_helpers PRIVATE ${objects} test_support)
    endif()
    if(TARGET ${parent}_helpers)
        target_link_libraries(${area}_helpers INTERFACE ${parent}_helpers)
    endif()

    file(GLOB sources CONFIGURE_DEPENDS tests/${folder}/programs/*.c)
    set(programs "")
    foreach(source ${sources})
        cmake_path(GET source STEM name)
        add_test_program(${area}_${name} ${source} tests/${folder}/programs ${area}_helpers
                         ${objects})
        list(APPEND programs ${area}_${name})
    endforeach()

    file(GLOB sources CONFIGURE_DEPENDS tests/${folder}/test_*.c tests/${folder}/slow_*.c)
    foreach(source ${sources})
        cmake_path(GET source STEM name)
        add_test_program(${area}_${name} ${source} tests/${folder} ${area}_helpers ${objects})
        if(programs)
            add_dependencies(${area}_${name} ${programs})
        endif()
        if(name MATCHES "^slow_")
            set(pace slow)
            set(limit 3600)
        else()
            set(pace quick)
            set(limit 900)
        endif()
        add_dependencies(${pace}_tests ${area}_${name})
        add_test(NAME ${folder}/${name} COMMAND ${area}_${name})
        # Each test has a watchdog of its own. This limit is for the suite, should that fail.
        set_tests_properties(${folder}/${name} PROPERTIES LABELS ${pace} TIMEOUT ${limit}
                             ENVIRONMENT "${sanitizer_options}")
        if("${folder}/${name}" MATCHES "gpu/|cuda")
            add_dependencies(gpu_tests ${area}_${name})
            set_property(TEST ${folder}/${name} APPEND PROPERTY LABELS gpu)
        endif()
    endforeach()
endfunction()

add_helpers(test_support support sim)
target_link_libraries(test_support PUBLIC test_base)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/tests tests/* tests/coll/*
     tests/frontend/* tests/proto/* tests/transport/*)
list(FILTER folders EXCLUDE REGEX "^(support|sim)$|/programs$|\\.")
foreach(folder ${folders})
    add_area(${folder})
endforeach()
target_link_libraries(core_helpers INTERFACE proto_helpers)
target_link_libraries(proto_xfer_helpers INTERFACE proto_rma_helpers)
target_link_libraries(transport_shm_helpers INTERFACE cm_helpers)
target_link_libraries(transport_tcp_helpers INTERFACE cm_helpers)
target_link_libraries(coll_gpu_helpers INTERFACE gpu_helpers)
target_link_libraries(random_helpers PUBLIC coll_helpers)
foreach(call malloc calloc realloc aligned_alloc strdup strndup free)
    target_link_options(random_helpers INTERFACE LINKER:--wrap=${call})
endforeach()
foreach(area ucp ucc ofi mpi)
    if(TARGET frontend_${area}_helpers)
        target_link_libraries(frontend_${area}_helpers INTERFACE mpi_helpers)
    endif()
endforeach()
add_dependencies(transport_shm_test_ptracer weft_tool)
if(TARGET frontend_mpi_test_collectives AND TARGET frontend_ucp)
    add_dependencies(frontend_mpi_helpers frontend_mpi_select frontend_ucp frontend_preload weft_tool)
endif()
if(TARGET frontend_ucp_test_exec)
    add_dependencies(frontend_ucp_test_exec frontend_ucp frontend_preload weft_tool)
endif()

# The stand-in for the CUDA driver. It has the real one's name, and is never installed.
file(GLOB sources CONFIGURE_DEPENDS tests/gpu/standin/*.c)
add_library(cuda_standin SHARED EXCLUDE_FROM_ALL ${sources})
target_include_directories(cuda_standin PRIVATE include src tests)
target_link_libraries(cuda_standin PRIVATE Threads::Threads m)
set_target_properties(cuda_standin PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY tests/gpu/standin)
add_dependencies(gpu_helpers cuda_standin)
target_link_libraries(gpu_helpers PRIVATE proto_helpers coll_helpers)

# The same for NCCL.
add_library(nccl_standin SHARED EXCLUDE_FROM_ALL tests/gpu/nccl/standin.c)
target_include_directories(nccl_standin PRIVATE include src tests)
target_link_libraries(nccl_standin PRIVATE cuda_standin)
set_target_properties(nccl_standin PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY tests/gpu/nccl)
add_dependencies(coll_gpu_test_nccl nccl_standin)
add_dependencies(gpu_test_bench weft_tool)
target_link_libraries(gpu_slow_mpi PRIVATE mpi_helpers)
foreach(area ucp ucc ofi)
    if(TARGET frontend_${area}_test_cuda)
        target_link_libraries(frontend_${area}_test_cuda PRIVATE gpu_helpers)
    endif()
endforeach()

# The suites that make calls fail get each call that inject.c wraps.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tests/faults/inject.c)
file(STRINGS tests/faults/inject.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^[A-Z_]+\\(([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
target_link_options(faults_helpers INTERFACE ${wrapped})

if(WEFT_SANITIZE MATCHES fuzzer)
    execute_process(OUTPUT_VARIABLE library OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND ${CMAKE_C_COMPILER}
                    -print-file-name=libclang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR}.a)
    target_link_options(fuzz_slow_search PRIVATE LINKER:--undefined=LLVMFuzzerRunDriver)
    target_link_libraries(fuzz_slow_search PRIVATE ${library} stdc++)
endif()
