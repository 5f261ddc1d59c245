# The front ends compile against their upstream projects' installed headers. One whose headers are
# missing is left out, with its tests, and `make` prints the file left-out.txt.
set(WEFT_UCX_PREFIX "" CACHE PATH "Where UCX 1.22 or later is installed, for its headers")
set(WEFT_UCC_PREFIX "" CACHE PATH "Where UCC 1.8 or later is installed, for its headers")
set(frontends_left_out "")

# Compiles src/frontend/AREA into AREA_objects, which the suites of tests/frontend/AREA link, and into the
# shared library `frontend_AREA`, which goes into lib/FOLDER.
function(add_frontend area folder)
    add_frontend_from(${area} ${area} ${folder} ${ARGN})
endfunction()

# The same for one of several builds of src/frontend/SOURCE.
function(add_frontend_from source area folder)
    file(GLOB sources CONFIGURE_DEPENDS src/frontend/${source}/*.c)
    add_library(${area}_objects OBJECT ${sources})
    target_compile_options(${area}_objects PRIVATE -fPIC -fvisibility=hidden
                           -fno-semantic-interposition)
    target_include_directories(${area}_objects PRIVATE include src)
    target_include_directories(${area}_objects SYSTEM PUBLIC ${ARGN})

    add_library(frontend_${area} SHARED $<TARGET_OBJECTS:${area}_objects>)
    target_link_libraries(frontend_${area} PRIVATE weft Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(frontend_${area} PROPERTIES INSTALL_RPATH $ORIGIN/..
                          LIBRARY_OUTPUT_DIRECTORY lib/${folder})
    install(TARGETS frontend_${area}
            LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/${folder} NAMELINK_SKIP)
endfunction()

# `need` completes the words "Left out: ".
macro(leave_out_frontend area need)
    list(APPEND frontends_left_out ${area})
    set(${area}_need "${need}")
endmacro()

# Sets `result` to the first include folder whose AREA/api/AREA_version.h is of 1.MINOR or later.
function(find_upstream_headers result area minor prefix)
    if(prefix)
        set(folders ${prefix}/include)
    else()
        set(folders ${PROJECT_BINARY_DIR}/conda/headers /usr/local/include /usr/include)
    endif()
    set(${result} "" PARENT_SCOPE)
    foreach(folder ${folders})
        file(GLOB header CONFIGURE_DEPENDS ${folder}/${area}/api/${area}_version.h)
        if(header)
            file(STRINGS ${header} line REGEX "^#define UC._API_MINOR")
            string(REGEX MATCH "[0-9]+" found "${line}")
            if(found GREATER_EQUAL minor)
                set(${result} ${folder} PARENT_SCOPE)
                return()
            endif()
        endif()
    endforeach()
endfunction()

# A library that takes the place of upstream's, under the same SONAME.
macro(add_drop_in area soversion project minor)
    file(GLOB sources CONFIGURE_DEPENDS src/frontend/${area}/*.c)
    find_upstream_headers(headers ${area} ${minor} "${WEFT_${project}_PREFIX}")
    if(sources AND headers)
        add_frontend(${area} weft ${headers})
        set_target_properties(frontend_${area} PROPERTIES OUTPUT_NAME ${area} SOVERSION ${soversion})
    elseif(sources)
        leave_out_frontend(${area} "lib${area}, which needs the headers of ${project} 1.${minor} \
(put micromamba on the PATH, or give ${project}_PREFIX=DIR)")
    endif()
endmacro()

add_drop_in(ucp 0 UCX 22)
add_drop_in(ucc 1 UCC 8)
include(cmake/ofi.cmake OPTIONAL)
include(cmake/mpi.cmake)

# What `weft exec` preloads whichever interface the program has.
add_frontend(preload weft)
set_target_properties(frontend_preload PROPERTIES OUTPUT_NAME weft-preload
                      LINK_LIBRARIES "${CMAKE_DL_LIBS}")

# Installing these headers makes the next `make` configure again.
foreach(folder ${CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES})
    file(GLOB headers CONFIGURE_DEPENDS ${folder}/infiniband/verbs.h ${folder}/rdma/fabric.h)
endforeach()

set(line "")
if(NOT VERBS_FOUND)
    include(CheckIncludeFile)
    unset(VERBS_FOUND CACHE)
    check_include_file(infiniband/verbs.h VERBS_FOUND)
endif()
if(NOT VERBS_FOUND)
    # No object depends on a header that is missing, so it is this flag that rebuilds them.
    add_compile_definitions(WEFT_NO_VERBS)
    set(line "; InfiniBand and RoCE, which need libibverbs-dev")
endif()
foreach(area ${frontends_left_out})
    string(APPEND line "; ${${area}_need}")
endforeach()
string(REGEX REPLACE "^; (.+)" "Left out: \\1.\n" line "${line}")
file(WRITE ${PROJECT_BINARY_DIR}/left-out.txt "${line}")
