/* Opening and closing a context, and what it can say of itself. */
#include "core/context.h"

#include <stdlib.h>

#include "base/fd.h"
#include "base/fence.h"
#include "cm/cm.h"
#include "core/protocols.h"
#include "gpu/device.h"

static weft_status context_new(const char *const *settings, const char *file, bool real,
                               weft_context **opened) {
    weft_context *context = calloc(1, sizeof *context);
    if (!context)
        return error_no_memory("a context");
    weft_status status = settings_load(&context->settings, settings, file);
    if (status != WEFT_OK) {
        free(context);
        return status;
    }
    protocols_open_context(context);
    context->references = 1;
    context->fork_generation = fork_generation();
    if (real) {
        fence_setup();
        status = cm_open(&context->settings, &context->cm);
    }
    if (status != WEFT_OK) {
        context->cm = NULL;
        context_release(context);
        return status;
    }
    *opened = context;
    return WEFT_OK;
}

weft_status weft_context_open(const weft_context_args *args, weft_context **context) {
    if (!context)
        return error_null(__func__, "place for the context");
    *context = NULL;
    weft_context_args known;
    weft_status status = args_read(__func__, &known, sizeof known, args, 0);
    return status != WEFT_OK ? status
                             : context_new(known.settings, known.settings_file, true, context);
}

weft_status context_open_simulated(const char *const *settings, weft_context **context) {
    return context_new(settings, NULL, false, context);
}

void context_retain(weft_context *context) {
    atomic_fetch_add(&context->references, 1);
}

void context_release(weft_context *context) {
    if (atomic_fetch_sub(&context->references, 1) > 1)
        return;
    if (context->cm)
        cm_close(context->cm);
    protocols_free_context(context);
    settings_free(&context->settings);
    free(context);
}

weft_status context_check_owner(const char *call, const weft_context *context) {
    if (context->fork_generation == fork_generation())
        return WEFT_OK;
    return error_set(WEFT_ERR_INVALID,
                     "%s: the context belongs to the parent process; open one after the fork",
                     call);
}

void weft_context_close(weft_context *context) {
    if (context && context->fork_generation == fork_generation())
        context_release(context);
}

weft_status weft_context_describe(weft_context *context,
                                  void (*visit)(void *user, const weft_fact *fact), void *user) {
    if (!context || !visit)
        return error_null(__func__, context ? "function to call" : "context");
    if (context->cm)
        cm_describe(context->cm, visit, user);
    settings_describe(&context->settings, visit, user);
    devices_describe(visit, user);
    return WEFT_OK;
}

const struct settings *context_settings(const weft_context *context) {
    return &context->settings;
}

weft_status context_offer(weft_context *context, uint64_t token, int fd) {
    if (!context->cm)
        return error_set(WEFT_ERR_UNSUPPORTED, "a simulated context shares no memory");
    return cm_offer(context->cm, token, fd);
}

void context_withdraw(weft_context *context, uint64_t token) {
    if (context->cm)
        cm_withdraw(context->cm, token);
}
