/* The driver's interface as Weft declares it, the stand-in's strictness, and the memory kind. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weft/weft.h>

#include "gpu/device.h"
#include "gpu/gpu.h"
#include "support/command.h"

/* Each prototype is declared again, which fails if it differs. A name that cuda.h turns into
 * another is not of the present version. */
static const char against_toolkit[] =
    "#include <cuda.h>\n"
    "#include \"gpu/standin/standin.h\"\n"
    "#define TEXT(name) #name\n"
    "#define CURRENT(name, ...) _Static_assert(sizeof #name == sizeof TEXT(name), #name);\n"
    "#define VALUE(name, value) _Static_assert(name == value, #name);\n"
    "#define PLACE(type, name) _Static_assert(offsetof(struct ours, name) == "
    "offsetof(CUDA_MEMCPY2D, name), #name);\n"
    "CUDA_FUNCTIONS(CURRENT) CUDA_TEST_FUNCTIONS(CURRENT) CUDA_CONSTANTS(VALUE)\n"
    "struct ours { CUDA_COPY_FIELDS(CUDA_FIELD, src, void *) CUDA_COPY_FIELDS(CUDA_FIELD, dst, "
    "void *) size_t WidthInBytes, Height; };\n"
    "CUDA_COPY_FIELDS(PLACE, src, ) CUDA_COPY_FIELDS(PLACE, dst, ) PLACE(, Height)\n"
    "_Static_assert(sizeof(CUipcMemHandle) == 64, \"size\");\n";

TEST(the_declarations_are_those_of_the_toolkit) {
    if (access("/usr/local/cuda/include/cuda.h", R_OK))
        test_skip("there is no toolkit in /usr/local/cuda");
    command_ok(
        "%s -fsyntax-only -I/usr/local/cuda/include -I%s/src -I%s/tests -x c - <<'END'\n%sEND",
        BUILD_COMPILER, SOURCE_DIR, SOURCE_DIR, against_toolkit);
    if (access("/usr/local/cuda/lib64/stubs/libcuda.so", R_OK))
        return;
    const char *symbols = command_ok("nm -D /usr/local/cuda/lib64/stubs/libcuda.so");
#define EXPORTED(name, ...) assert_contains(symbols, " " #name "\n");
    CUDA_FUNCTIONS(EXPORTED)
    CUDA_TEST_FUNCTIONS(EXPORTED)
}

TEST(device_memory_faults_when_the_host_touches_it) {
    gpu_require_standin("promise a fault");
    pid_t child = fork();
    if (!child) {
        gpu_start();
        volatile char *memory = gpu_alloc(8);
        (void)signal(SIGSEGV, SIG_DFL);
        _exit(*memory);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static struct device *device_at(const void *address) {
    struct device *device;
    assert_ok(device_find(address, WEFT_MEMORY_DETECT, &device));
    return device;
}

TEST(each_kind_of_pointer_is_told_apart) {
    gpu_start();
    for (enum gpu_kind kind = 0; kind < GPU_KINDS; kind++) {
        char *base = gpu_alloc_kind(kind, 5000);
        struct device *device = device_at(base + 4999);
        struct device_allocation share;
        assert_int_equal(device != NULL, kind >= ON_DEVICE);
        if (device)
            assert_int_equal(device_export(device, base + 7, &share), kind == ON_DEVICE);
        assert_status(device_find(base, WEFT_MEMORY_CUDA, &device),
                      kind == ON_HOST ? WEFT_ERR_INVALID : WEFT_OK);
    }
}

TEST(blocking_copies_are_made_to_land_before_they_return) {
    gpu_start();
    struct pointer_info where;
    void *base = gpu_alloc(100);
    struct device *device = device_at(base);
    device->ops->locate(base, &where);
    assert_false(where.copies_lag);
}

TEST(the_threads_context_is_left_as_it_was) {
    gpu_start();
    void *base = gpu_alloc(100);
    CUcontext context;
    assert_cuda(gpu.cuCtxSetCurrent(NULL));
    struct device *device = device_at(base);
    assert_ok(device->ops->zero(device, device->stream, base, 100));
    assert_ok(device->ops->finish(device, device->stream));
    assert_cuda(gpu.cuCtxGetCurrent(&context));
    assert_null(context);
}

TEST(a_stream_wait_holds_later_work_and_sees_earlier_work_end) {
    gpu_start();
    char *memory = gpu_alloc(64);
    char *pinned = gpu_alloc_kind(ON_PINNED, 64);
    void *stream = gpu_stream();
    struct device *device = device_at(memory);
    struct stream_wait wait;
    unsigned block = gpu_block(stream);
    assert_ok(stream_wait_insert(&wait, device, stream));
    gpu_queue_copy(stream, pinned, memory, 64);
    sleep_ms(3);
    assert_false(stream_wait_reached(&wait));
    gpu_unblock(block);
    while (!stream_wait_reached(&wait))
        sleep_ms(1);
    assert_false(device_sync_begin(true));
    gpu_fill(memory, 64, 5);
    assert_false(gpu_is_idle(stream));
    stream_wait_release(&wait);
    gpu_sync(stream);
    assert_pattern(pinned, 64, 5);
    assert_false(stream_waits_exist());
}

static void *freed_at_exit;

static void free_at_exit(void) {
    gpu_free(freed_at_exit);
}

/* Returns what it has written to stderr. */
static const char *exit_with_stream_waits(const char *loading) {
    (void)fflush(NULL);
    pid_t child = fork();
    if (!child) {
        struct stream_wait wait;
        setenv("CUDA_MODULE_LOADING", loading, 1);
        assert_non_null(freopen("stderr", "w", stderr));
        gpu_start();
        struct device *device = device_at(freed_at_exit = gpu_alloc(8));
        assert_int_equal(atexit(free_at_exit), 0);
        for (int i = 0; i < 2; i++)
            assert_ok(stream_wait_insert(&wait, device, gpu_stream()));
        exit(7);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 7);
    return command_ok("cat stderr");
}

TEST(an_exit_lets_streams_go_and_lazy_loading_is_warned_of_once) {
    gpu_offer_to_commands();
    assert_string_equal(exit_with_stream_waits("EAGER"), "");
    const char *text = exit_with_stream_waits("LAZY");
    assert_contains(text, "set CUDA_MODULE_LOADING=EAGER");
    assert_string_equal(strchr(text, '\n'), "\n");
}

TEST(cuda_costs_nothing_until_the_program_loads_it) {
    gpu_offer_to_commands();
    assert_contains(command_ok(BUILD_DIR "/tests/gpu/programs/late"),
                    "again: noticed 0, suspected 0, loaded 0\n"
                    "another library: noticed 1, suspected 0, loaded 0\n"
                    "without it: noticed 0, suspected 0, loaded 0\n"
                    "device: noticed 1, suspected 1, loaded 1\n");
}

TEST(info_names_the_devices_or_says_why_there_are_none) {
    const char *bare = command_ok(BUILD_DIR "/bin/weft info");
    if (access("/proc/driver/nvidia", F_OK) && !gpu_is_real())
        assert_contains(bare, "cuda    unusable");
    gpu_offer_to_commands();
    const char *text = command_ok(BUILD_DIR "/bin/weft info");
    assert_contains(text, "cuda    usable, driver ");
    assert_contains(text, " (sm_");
}

TEST(the_example_passes_its_blocks_round) {
    gpu_offer_to_commands();
    assert_contains(
        command_ok(BUILD_DIR "/bin/weft run -n 3 " BUILD_DIR "/examples/gpu_ring 99999"),
        "99999 bytes went round 3 ranks");
}
