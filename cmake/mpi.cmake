# The front end for MPI's collectives: one build for each family whose mpi.h is there, and the
# library that chooses between them in each process. Any version's header serves all versions.
set(WEFT_OPENMPI_PREFIX "" CACHE PATH "Where Open MPI is installed, for its mpi.h")
set(WEFT_MPICH_PREFIX "" CACHE PATH "Where MPICH is installed, for its mpi.h")

# Sets `result` to the folders of that family's headers, or to nothing.
function(find_mpi_headers result family module prefix)
    set(folders ${prefix}/include)
    if(NOT prefix)
        execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --variable=includedir ${module}
                        OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
        list(APPEND folders ${PROJECT_BINARY_DIR}/conda/mpi-headers/${family})
    endif()
    set(${result} "" PARENT_SCOPE)
    foreach(folder ${folders})
        file(GLOB header CONFIGURE_DEPENDS ${folder}/mpi.h)
        if(header)
            set(${result} ${folder} PARENT_SCOPE)
            return()
        endif()
    endforeach()
endfunction()

find_mpi_headers(openmpi_headers openmpi ompi-c "${WEFT_OPENMPI_PREFIX}")
find_mpi_headers(mpich_headers mpich mpich "${WEFT_MPICH_PREFIX}")

if(NOT openmpi_headers AND NOT mpich_headers)
    leave_out_frontend(mpi "MPI's collectives, which need libopenmpi-dev or libmpich-dev")
    return()
endif()

add_frontend(mpi_select weft)
set_target_properties(frontend_mpi_select PROPERTIES OUTPUT_NAME weft-mpi
                      LINK_LIBRARIES "${CMAKE_DL_LIBS};Threads::Threads")

foreach(family openmpi mpich)
    if(${family}_headers)
        add_frontend_from(mpi mpi_${family} weft ${${family}_headers})
        set_target_properties(frontend_mpi_${family} PROPERTIES OUTPUT_NAME weft-mpi-${family})
        add_dependencies(frontend_mpi_select frontend_mpi_${family})
    else()
        leave_out_frontend(mpi_${family} "the collectives of ${family}, which need lib${family}-dev")
    endif()
endforeach()
