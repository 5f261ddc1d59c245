/* Teams of real processes with a GPU each, and samples of collectives whose buffers lie on it. */
#pragma once

#include "coll/sample.h"
#include "gpu/gpu.h"
#include "support/ranks.h"

/* Runs `body` in `size` processes, each with its world team. The ranks take the GPUs in turn. */
void squad_run(int size, void (*body)(weft_team *world));

/* Inside it: whether calls can go between the devices. */
bool squad_has_ipc(void);

struct gpu_sample {
    struct sample sample;
    weft_collective_args args;
    enum gpu_kind kinds[2];
    void *buffers[2]; /* in and out */
};

void gpu_sample_make(struct gpu_sample *made, weft_team *team, struct recipe recipe,
                     enum gpu_kind in, enum gpu_kind out);
/* Checks both buffers, gaps included, and frees the sample. */
void gpu_sample_check(struct gpu_sample *made);
/* Makes one, calls it without an op, and checks it. */
void gpu_sample_run(weft_team *team, struct recipe recipe, enum gpu_kind kind);

/* How many calls have taken a path, and what is said of it. */
uint64_t calls_by(const weft_team *team, const char *path);
const char *note_on(const weft_team *team, const char *path);
