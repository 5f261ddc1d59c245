/* The stand-in's streams, and the copies, events and kernels that they run. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "gpu/standin/state.h"

#define LATE (300 * MICROSECOND)

enum { QUEUE_MAX = 1024, PARAMETERS_MAX = 16 };

struct CUfunc_st {
    struct CUfunc_st *next;
    CUcontext context;
    standin_kernel run;
    bool loaded;
    unsigned parameters;
    size_t sizes[PARAMETERS_MAX];
};

struct CUmod_st {
    struct CUmod_st *next;
    CUcontext context;
    char *text;
};

struct work {
    struct work *next;
    uint64_t number, due;
    enum { COPY, FILL, STORE, WAIT, LAUNCH } kind;
    char *to;
    const char *from;
    size_t to_pitch, from_pitch, width, height;
    uint32_t value;
    CUfunction function;
    unsigned blocks, threads;
    _Alignas(16) char bytes[]; /* a pageable source, or a kernel's parameters */
};

struct CUstream_st {
    struct CUstream_st *next;
    CUcontext context;
    bool legacy, blocking, capturing;
    struct work *first, *last;
    unsigned queued;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t number;
};

static CUstream streams;
static CUmodule modules;
static CUfunction functions;
static uint64_t numbers;
static unsigned fails_in;
static _Atomic uint64_t copied;
static bool engine_runs;
static CUcontext running; /* of the kernel that runs */
static unsigned stalls;
static struct CUevent_st pageable; /* behind the last such copy */

static void *checked(void *memory) {
    if (!memory)
        abort();
    return memory;
}

static CUstream stream_new(bool legacy, bool blocking) {
    CUstream stream = checked(malloc(sizeof *stream));
    *stream = (struct CUstream_st){streams, current(), legacy, .blocking = blocking};
    return streams = stream;
}

/* NULL for a default stream without a context. The default streams are all the legacy one. */
static CUstream stream_of(CUstream handle) {
    bool special = (uintptr_t)handle <= 2;
    for (CUstream stream = streams; stream; stream = stream->next)
        if (special ? stream->legacy && stream->context == current()
                    : stream == handle && stream->context)
            return stream;
    if (!special) {
        (void)fprintf(stderr, "stand-in: %p is no stream\n", (void *)handle);
        abort();
    }
    return current() ? stream_new(true, true) : NULL;
}

/* They stay in the list, for events. */
void drop_streams(CUcontext context) {
    for (CUstream stream = streams; stream; stream = stream->next)
        stream->context = stream->context == context ? NULL : stream->context;
}

static bool has_passed(CUstream stream, uint64_t number) {
    return !stream->first || stream->first->number > number;
}

void *standin_reach(const void *pointer) {
    struct resolved place = resolve((uintptr_t)pointer, 0);
    if (place.kind == PAGEABLE || (running && place.context && place.context != running)) {
        (void)fprintf(stderr, "stand-in: a kernel cannot reach %p\n", pointer);
        abort();
    }
    return place.bytes;
}

static void launch(const struct work *work) {
    void *arguments[PARAMETERS_MAX];
    const char *at = work->bytes;
    for (unsigned i = 0; i < work->function->parameters; i++) {
        arguments[i] = (void *)at;
        at += round_up(work->function->sizes[i], 16);
    }
    running = work->function->context;
    work->function->run(work->blocks, work->threads, arguments);
    running = NULL;
}

/* False if it has to wait. */
static bool carry_out(CUstream stream, const struct work *work) {
    for (CUstream other = streams; other && stream->blocking; other = other->next)
        if (other->context == stream->context && other->blocking &&
            (other->legacy || stream->legacy) && !has_passed(other, work->number - 1))
            return false;
    if (work->kind == WAIT)
        return (int32_t)(__atomic_load_n((uint32_t *)work->to, __ATOMIC_ACQUIRE) - work->value) >=
               0;
    if (work->kind == STORE)
        __atomic_store_n((uint32_t *)work->to, work->value, __ATOMIC_RELEASE);
    else if (fails_in && !--fails_in)
        fault = ILLEGAL_ADDRESS;
    else if (work->kind == LAUNCH)
        launch(work);
    else if (work->kind == FILL)
        memset(work->to, (int)work->value, work->width);
    else
        for (size_t row = 0; row < work->height; row++)
            memmove(work->to + row * work->to_pitch, work->from + row * work->from_pitch,
                    work->width);
    return true;
}

/* After a fault, work is dropped. */
static void run(CUstream stream, uint64_t until) {
    for (struct work *work; (work = stream->first); free(work)) {
        if (!fault && (work->due > until || !carry_out(stream, work)))
            break;
        stream->first = work->next;
        stream->queued--;
    }
}

static void *engine(void *unused) {
    call_begin(NEEDS_START);
    for (bool busy = true; busy;) {
        nap();
        busy = false;
        for (CUstream stream = streams; stream; stream = stream->next) {
            run(stream, clock_now());
            busy |= stream->first != NULL;
        }
    }
    engine_runs = false;
    call_end(CUDA_SUCCESS);
    return unused;
}

static void start_engine(void) {
    pthread_t thread;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, engine, NULL) || pthread_detach(thread))
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    engine_runs = true;
}

static CUresult await(CUstream stream, uint64_t number) {
    for (run(stream, NEVER); !has_passed(stream, number); run(stream, NEVER))
        nap();
    return fault;
}

void stall(void) {
    stalls++;
    uint64_t number = numbers;
    for (CUstream stream = streams; stream; stream = stream->next)
        await(stream, number);
    stalls--;
}

static void await_stalls(void) {
    while (stalls)
        nap();
}

/* A full queue blocks the caller. `made` is NULL, or has the bytes of the work already. */
static CUresult enqueue(CUstream handle, const struct work *given, struct work *made) {
    CUstream stream = stream_of(handle);
    struct work *work = made ? made : checked(malloc(sizeof *work));
    if (!stream || stream->context != current() || stream->capturing) {
        free(work);
        return stream && stream->capturing ? CAPTURE_UNSUPPORTED : INVALID_HANDLE;
    }
    await_stalls();
    while (stream->queued >= QUEUE_MAX)
        await(stream, stream->first->number);
    *work = *given;
    work->number = ++numbers;
    work->due = clock_now() + LATE;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    if (!engine_runs)
        start_engine();
    return CUDA_SUCCESS;
}

void standin_fail_after(unsigned count) {
    call_begin(NEEDS_START);
    fails_in = count;
    fault = count ? fault : ILLEGAL_ADDRESS;
    call_end(CUDA_SUCCESS);
}

uint64_t standin_copied(void) {
    return copied;
}

/* ---- Streams and events ---- */

DEFINE(cuStreamCreateWithPriority, NEEDS_CONTEXT, (CUstream * stream, unsigned flags, int priority),
       (stream, flags, priority)) {
    (void)priority;
    *stream = stream_new(false, !(flags & CU_STREAM_NON_BLOCKING));
    return CUDA_SUCCESS;
}

DEFINE(cuStreamGetCtx, NEEDS_START, (CUstream handle, CUcontext *context), (handle, context)) {
    CUstream stream = stream_of(handle);
    if (!stream)
        return INVALID_CONTEXT;
    *context = stream->context;
    return CUDA_SUCCESS;
}

DEFINE(cuStreamSynchronize, NEEDS_NO_CAPTURE, (CUstream handle), (handle)) {
    return stream_of(handle) ? await(stream_of(handle), numbers) : INVALID_HANDLE;
}

DEFINE(cuStreamQuery, NEEDS_NO_CAPTURE, (CUstream handle), (handle)) {
    return stream_of(handle)->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

DEFINE(cuStreamIsCapturing, NEEDS_CONTEXT, (CUstream handle, CUstreamCaptureStatus *status),
       (handle, status)) {
    *status = stream_of(handle) && stream_of(handle)->capturing;
    return stream_of(handle) ? CUDA_SUCCESS : INVALID_HANDLE;
}

DEFINE(cuStreamBeginCapture_v2, NEEDS_CONTEXT, (CUstream handle, CUstreamCaptureMode mode),
       (handle, mode)) {
    stream_of(handle)->capturing = true;
    capturing_globally = !mode;
    capture_ruined = false;
    return CUDA_SUCCESS;
}

DEFINE(cuStreamEndCapture, NEEDS_CONTEXT, (CUstream handle, struct CUgraph_st **graph),
       (handle, graph)) {
    stream_of(handle)->capturing = capturing_globally = false;
    *graph = NULL;
    return capture_ruined ? CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static CUresult use_word(CUstream stream, CUdeviceptr address, struct work work) {
    struct resolved word = resolve(address, 4);
    work.to = word.bytes;
    if (!word.bytes || address % 4 || word.kind == PAGEABLE || word.kind == MANAGED)
        return INVALID_VALUE;
    return enqueue(stream, &work, NULL);
}

DEFINE(cuStreamWriteValue32_v2, NEEDS_CONTEXT,
       (CUstream stream, CUdeviceptr address, uint32_t value, unsigned flags),
       (stream, address, value, flags)) {
    return flags ? INVALID_VALUE
                 : use_word(stream, address, (struct work){.kind = STORE, .value = value});
}

DEFINE(cuStreamWaitValue32_v2, NEEDS_CONTEXT,
       (CUstream stream, CUdeviceptr address, uint32_t value, unsigned flags),
       (stream, address, value, flags)) {
    return flags ? INVALID_VALUE
                 : use_word(stream, address, (struct work){.kind = WAIT, .value = value});
}

DEFINE(cuEventCreate, NEEDS_CONTEXT, (CUevent * event, unsigned flags), (event, flags)) {
    (void)flags;
    *event = checked(calloc(1, sizeof **event));
    (*event)->context = current();
    return CUDA_SUCCESS;
}

DEFINE(cuEventRecord, NEEDS_CONTEXT, (CUevent event, CUstream handle), (event, handle)) {
    CUstream stream = stream_of(handle);
    if (!event || !stream || stream->context != event->context)
        return INVALID_HANDLE;
    event->stream = stream;
    event->number = numbers;
    return CUDA_SUCCESS;
}

DEFINE(cuEventQuery, NEEDS_NO_CAPTURE, (CUevent event), (event)) {
    await_stalls();
    if (!event)
        return INVALID_HANDLE;
    return !event->stream || has_passed(event->stream, event->number) ? CUDA_SUCCESS
                                                                      : CUDA_ERROR_NOT_READY;
}

DEFINE(cuEventDestroy_v2, NEEDS_START, (CUevent event), (event)) {
    await_stalls();
    free(event);
    return event ? CUDA_SUCCESS : INVALID_HANDLE;
}

/* ---- Copies ---- */

/* A pageable source is read during the call, and a copy to pageable memory ends in it. */
DEFINE(cuMemcpy2DAsync_v2, NEEDS_CONTEXT, (const CUDA_MEMCPY2D *rows, CUstream stream),
       (rows, stream)) {
    size_t width = rows->WidthInBytes;
    size_t height = rows->Height;
    if (!width || !height)
        return CUDA_SUCCESS;
    struct resolved to = resolve(rows->dstDevice, (height - 1) * rows->dstPitch + width);
    struct resolved from = resolve(rows->srcDevice, (height - 1) * rows->srcPitch + width);
    if (rows->srcMemoryType != CU_MEMORYTYPE_UNIFIED ||
        rows->dstMemoryType != CU_MEMORYTYPE_UNIFIED || !to.bytes || !from.bytes)
        return INVALID_VALUE;
    if (height > 1 && (min_u64(rows->srcPitch, rows->dstPitch) < width ||
                       max_u64(rows->srcPitch, rows->dstPitch) > INT32_MAX ||
                       (to.context && from.context && rows->srcPitch % 512)))
        return INVALID_VALUE;
    struct work work = {
        .kind = COPY, to.bytes, from.bytes, rows->dstPitch, rows->srcPitch, width, height};
    struct work *made = NULL;
    bool paged = to.kind == PAGEABLE || from.kind == PAGEABLE;
    if (paged && pageable.stream)
        await(pageable.stream, pageable.number);
    copied += width * height;
    if (from.kind == PAGEABLE) {
        made = checked(malloc(sizeof *made + width * height));
        for (size_t row = 0; row < height; row++)
            memcpy(made->bytes + row * width, from.bytes + row * rows->srcPitch, width);
        work.from = made->bytes;
        work.from_pitch = width;
    }
    CUresult result = enqueue(stream, &work, made);
    if (paged && !result)
        pageable = (struct CUevent_st){current(), stream_of(stream), numbers};
    return result || to.kind != PAGEABLE ? result : await(stream_of(stream), numbers);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpy2DAsync_v2(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                               .srcDevice = from,
                                               .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                               .dstDevice = to,
                                               .WidthInBytes = size,
                                               .Height = 1},
                              stream);
}

DEFINE(cuMemsetD8Async, NEEDS_CONTEXT,
       (CUdeviceptr base, unsigned char value, size_t size, CUstream stream),
       (base, value, size, stream)) {
    struct resolved to = resolve(base, size);
    if (!to.bytes || to.kind == PAGEABLE)
        return INVALID_VALUE;
    return enqueue(
        stream, &(struct work){.kind = FILL, .to = to.bytes, .width = size, .value = value}, NULL);
}

/* ---- Kernels, which are loaded lazily ---- */

DEFINE(cuModuleLoadData, NEEDS_NO_CAPTURE, (CUmodule * module, const void *image),
       (module, image)) {
    const char *version = strstr(image, ".version ");
    if (!version)
        return INVALID_PTX;
    if (strtod(version + 9, NULL) > 7.75)
        return PTX_TOO_NEW;
    const char *path = getenv("STANDIN_SAVES_PTX");
    FILE *file = path ? checked(fopen(path, "w")) : NULL;
    if (file && (fputs(image, file) < 0 || fclose(file)))
        abort();
    stall();
    *module = checked(malloc(sizeof **module));
    **module = (struct CUmod_st){modules, current(), checked(strdup(image))};
    modules = *module;
    return CUDA_SUCCESS;
}

/* As in ".param .align 8 .b8 name[168]" or ".param .u64 name". */
static size_t parameter_size(const char *text) {
    const char *end = text + strcspn(text, "[,)");
    return *end == '[' ? strtoul(end + 1, NULL, 10)
                       : strtoul(strchr(text + 1, '.') + 2, NULL, 10) / 8;
}

DEFINE(cuModuleGetFunction, NEEDS_CONTEXT, (CUfunction * found, CUmodule module, const char *name),
       (found, module, name)) {
    char entry[128];
    (void)snprintf(entry, sizeof entry, ".entry %s(", name);
    const char *at = strstr(module->text, entry);
    if (!at || !standin_find_kernel(name))
        return NOT_FOUND;
    CUfunction function = checked(malloc(sizeof *function));
    *function = (struct CUfunc_st){functions, module->context, .run = standin_find_kernel(name)};
    for (const char *end = strchr(at, ')'); (at = strstr(at + 1, ".param")) && at < end;)
        function->sizes[function->parameters++ % PARAMETERS_MAX] = parameter_size(at);
    *found = functions = function;
    return CUDA_SUCCESS;
}

static void load(CUfunction function) {
    if (!function->loaded)
        stall();
    function->loaded = true;
}

DEFINE(cuFuncGetAttribute, NEEDS_CONTEXT,
       (int *value, CUfunction_attribute name, CUfunction function), (value, name, function)) {
    load(function);
    *value = 32;
    return name == CU_FUNC_ATTRIBUTE_NUM_REGS ? CUDA_SUCCESS : INVALID_VALUE;
}

DEFINE(cuLaunchKernel, NEEDS_CONTEXT,
       (CUfunction function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty,
        unsigned tz, unsigned shared, CUstream stream, void **arguments, void **extra),
       (function, blocks, y, z, threads, ty, tz, shared, stream, arguments, extra)) {
    if (!function || function->context != current())
        return INVALID_HANDLE;
    if (!blocks || blocks > INT32_MAX || !threads || threads > 1024 || y * z * ty * tz != 1 ||
        shared || extra)
        return INVALID_VALUE;
    load(function);
    struct work *made = checked(malloc(sizeof *made + 4096 + 16 * PARAMETERS_MAX));
    char *at = made->bytes;
    for (unsigned i = 0; i < function->parameters; i++) {
        memcpy(at, arguments[i], function->sizes[i]);
        at += round_up(function->sizes[i], 16);
    }
    struct work work = {.kind = LAUNCH, .function = function, .blocks = blocks, .threads = threads};
    return enqueue(stream, &work, made);
}
