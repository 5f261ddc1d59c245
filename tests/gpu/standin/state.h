/* What the stand-in's files share. One lock guards it all. */
#pragma once

#include "gpu/standin/standin.h"

enum {
    GPUS = 2,
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ALREADY_MAPPED = 208,
    NO_PEER_ACCESS = 217,
    INVALID_PTX = 218,
    PTX_TOO_NEW = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

struct CUctx_st {
    int device;
};

enum needs { NEEDS_START, NEEDS_CONTEXT, NEEDS_NO_CAPTURE };

/* Takes the lock, and returns the error if the call cannot be made now. */
CUresult call_begin(enum needs needs);
CUresult call_end(CUresult result);

/* Defines a call of the driver: its body runs under the lock. */
/* NOLINTBEGIN(bugprone-macro-parentheses): they are lists */
#define DEFINE(name, needs, parameters, arguments)                                                 \
    static CUresult do_##name parameters;                                                          \
    CUresult name parameters {                                                                     \
        CUresult result = call_begin(needs);                                                       \
        return call_end(result ? result : do_##name arguments);                                    \
    }                                                                                              \
    static CUresult do_##name parameters
/* NOLINTEND(bugprone-macro-parentheses) */

CUcontext current(void);
bool has_peer_access(int device, int other);
/* Lets go of the lock for a moment. */
void nap(void);

extern CUresult fault;
extern bool capturing_globally, capture_ruined;

/* Waits for all that any stream has. */
void stall(void);
/* For a reset. */
void drop_streams(CUcontext context);
void drop_memory(CUcontext context);

enum kind { PAGEABLE, PINNED, MANAGED, DEVICE, POOLED, IMPORTED };

struct resolved {
    char *bytes; /* NULL for a range that runs out of its allocation, or lies in a freed one */
    enum kind kind;
    CUcontext context; /* NULL for memory that all reach */
};

struct resolved resolve(CUdeviceptr address, size_t size);
