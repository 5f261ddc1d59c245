# Turns the device's kernels into PTX, which src/gpu/kernels.c embeds. The driver compiles it for
# sm_80 and every later device. Without an nvcc that works, Weft does their work on the host.
find_program(WEFT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda
             DOC "The nvcc for the device's kernels, or OFF")
# No fused multiply-add and no flushing of subnormals, for the same bits as the host.
set(nvcc ${WEFT_NVCC} -ptx -arch=compute_80 -fmad=false -ftz=false -prec-div=true
    -allow-unsupported-compiler -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)

if(WEFT_NVCC AND NOT WEFT_NVCC STREQUAL nvcc_that_works)
    file(WRITE ${PROJECT_BINARY_DIR}/probe.cu
         "__global__ void probe(const __grid_constant__ __int128 x) {}\n")
    execute_process(COMMAND ${nvcc} probe.cu WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                    RESULT_VARIABLE failed ERROR_VARIABLE why)
    if(failed)
        message(WARNING "The device's kernels are left out; they need CUDA 11.7 or later. ${why}")
        return()
    endif()
    set(nvcc_that_works ${WEFT_NVCC} CACHE INTERNAL "")
endif()

if(WEFT_NVCC)
    set(ptx ${PROJECT_BINARY_DIR}/kernels.ptx)
    add_custom_command(OUTPUT ${ptx} COMMAND ${nvcc} src/gpu/kernels.cu -o ${ptx}
                       WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                       DEPENDS src/gpu/kernels.cu src/gpu/kernel_code.h src/gpu/kernel_args.h
                               include/weft/data.h)
    set_source_files_properties(src/gpu/kernels.c PROPERTIES OBJECT_DEPENDS ${ptx}
                                COMPILE_DEFINITIONS KERNEL_PTX="${ptx}")
endif()
