/* A CUDA-aware MPI program, on a stock Open MPI with libucp and libucc below it. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/gpu.h"
#include "mpi/job.h"

static const char *const places[] = {ON_BOTH_PLACES("openmpi5")};

static void check_device_pointers(void) {
    if (access(BUILD_DIR "/lib/weft/libucc.so.1", R_OK))
        test_skip("libucc was left out of this build");
    gpu_offer_to_commands();
    struct job job = job_prepare(4);
    job_build(&job, "gpu");
    setenv("OMPI_MCA_coll_ucc_cts", "^", 1);
    /* Open MPI's own use of CUDA would copy around Weft, and needs more than the stand-in has. */
    setenv("OMPI_MCA_accelerator", "null", 1);
    const char *program =
        test_format("sh -c 'LD_LIBRARY_PATH=$LD_LIBRARY_PATH:%s exec %s/gpu'",
                    gpu_is_real() ? "/usr/lib" : getenv("LD_LIBRARY_PATH"), test_folder());
    assert_contains(job_run(&job, "", program), "passed\n");
}

TEST_EACH(messages_and_collectives_take_device_pointers, places) {
    check_device_pointers();
}

TEST_EACH(libucc_takes_device_pointers, places) {
    setenv("WEFT_MPI_COLLECTIVES", "off", 1);
    check_device_pointers();
}
