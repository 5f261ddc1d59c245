#include "transport/backlog.h"

#include <stdlib.h>
#include <string.h>

bool backlog_add(struct backlog *backlog, const void *bytes, size_t size, bool owed) {
    struct backlog_frame *frame = malloc(sizeof *frame + size);
    if (!frame)
        return false;
    *frame = (struct backlog_frame){.size = (uint32_t)size, .owed = owed};
    memcpy(frame->bytes, bytes, size);
    if (backlog->first)
        backlog->last->next = frame;
    else
        backlog->first = frame;
    backlog->last = frame;
    backlog->owed += owed;
    backlog->memory += sizeof *frame + size;
    return true;
}

void backlog_pop(struct backlog *backlog) {
    struct backlog_frame *frame = backlog->first;
    backlog->first = frame->next;
    backlog->owed -= frame->owed;
    backlog->memory -= sizeof *frame + frame->size;
    free(frame);
}

void backlog_clear(struct backlog *backlog) {
    while (backlog->first)
        backlog_pop(backlog);
}
