#include "gpu/squad.h"

#include "coll/team/members.h"
#include <stdlib.h>

#include "coll/sample.h"
#include "coll/team/team.h"
#include "gpu/kernels.h"

struct squad {
    void (*body)(weft_team *world);
};

static void member_main(int rank, void *arg) {
    const char *settings[] = {"WEFT_INTERFACES=lo", NULL};
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address all[RANKS_MOST];
    int gpus;
    gpu_start();
    assert_cuda(gpu.cuDeviceGetCount(&gpus));
    gpu_select(rank % gpus);
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    ((const struct squad *)arg)->body(world);
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
}

void squad_run(int size, void (*body)(weft_team *world)) {
    ranks_run(size, member_main, &(struct squad){body});
}

bool squad_has_ipc(void) {
    CUdevice first;
    CUdevice other;
    int reaches = 1;
    assert_cuda(gpu.cuDeviceGet(&first, 0));
    for (int at = 1; reaches && at < ranks_count() && !gpu.cuDeviceGet(&other, at); at++)
        assert_cuda(gpu.cuDeviceCanAccessPeer(&reaches, first, other));
    return reaches && kernel_image[0] && !getenv("WEFT_TRANSPORTS");
}

static struct side *side_of(struct gpu_sample *made, int at) {
    return at ? &made->sample.out : &made->sample.in;
}

/* Allocating would wait for streams that a test holds, so small buffers are cut from one piece. */
static void *carve(enum gpu_kind kind, size_t size) {
    static char *next[GPU_KINDS];
    static size_t left[GPU_KINDS];
    size = round_up(size, 16);
    if (size > left[kind])
        next[kind] = gpu_alloc_kind(kind, left[kind] = max_u64(size, 4 * MIB));
    left[kind] -= size;
    return next[kind] + left[kind];
}

void gpu_sample_make(struct gpu_sample *made, weft_team *team, struct recipe recipe,
                     enum gpu_kind in, enum gpu_kind out) {
    *made = (struct gpu_sample){.kinds = {in, out}};
    sample_make(&made->sample, recipe, weft_rank(team), weft_size(team));
    for (int at = 0; at < 2; at++) {
        const struct side *side = side_of(made, at);
        if (side->data) {
            made->buffers[at] = carve(made->kinds[at], side->length * sizeof *side->data);
            gpu_write(made->buffers[at], side->data, side->length * sizeof *side->data);
        }
    }
    made->args = made->sample.args;
    made->args.in = made->buffers[0];
    made->args.out = made->buffers[1];
}

void gpu_sample_check(struct gpu_sample *made) {
    for (int at = 0; at < 2; at++) {
        const struct side *side = side_of(made, at);
        gpu_read(side->data, made->buffers[at], side->length * sizeof *side->data);
    }
    sample_check(&made->sample);
}

void gpu_sample_run(weft_team *team, struct recipe recipe, enum gpu_kind kind) {
    struct gpu_sample made;
    gpu_sample_make(&made, team, recipe, kind, kind);
    assert_ok(weft_collective_with(team, &made.args, NULL));
    gpu_sample_check(&made);
}

static const struct note *find_note(const weft_team *team, const char *path) {
    static const struct note none;
    for (const struct note *note = team->notes.first; note; note = note->next)
        if (strcmp(note->path, path) == 0)
            return note;
    return &none;
}

uint64_t calls_by(const weft_team *team, const char *path) {
    return find_note(team, path)->transfers;
}

const char *note_on(const weft_team *team, const char *path) {
    const char *text = find_note(team, path)->text;
    return text ? text : "";
}
