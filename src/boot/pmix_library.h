/* The PMIx client library, loaded at run time, and the little of its binary interface that joining
 * needs. The PMIx Standard fixes these layouts and numbers, so no header of it is needed. */
#pragma once

#include <weft/core.h>

#include "base/common.h"

enum { PMIX_SUCCESS = 0, PMIX_OPERATION_SUCCEEDED = -157 };
enum { PMIX_BOOL = 1, PMIX_UINT32 = 14, PMIX_BYTE_OBJECT = 27 }; /* types of values */
enum { PMIX_GLOBAL = 3 };                                        /* a scope */

#define PMIX_RANK_WILDCARD (UINT32_MAX - 1)
#define PMIX_JOB_SIZE "pmix.job.size"
#define PMIX_COLLECT_DATA "pmix.collect"

struct pmix_proc {
    char space[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    union {
        bool flag;
        uint32_t uint32;
        struct {
            void *bytes;
            size_t size;
        } object;
        uint64_t largest[3];
    };
};

struct pmix_info {
    char key[512];
    uint32_t flags;
    struct pmix_value value;
};

/* The callbacks run on a thread of the library's. */
struct pmix_library {
    int (*init)(struct pmix_proc *self, struct pmix_info *info, size_t count);
    int (*finalize)(const struct pmix_info *info, size_t count);
    int (*put)(uint8_t scope, const char *key, struct pmix_value *value);
    int (*commit)(void);
    int (*fence_nb)(const struct pmix_proc *procs, size_t proc_count, const struct pmix_info *info,
                    size_t count, void (*done)(int status, void *user), void *user);
    /* The value, and the bytes of an object, are the caller's to free(). */
    int (*get)(const struct pmix_proc *proc, const char *key, const struct pmix_info *info,
               size_t count, struct pmix_value **value);
    int (*get_nb)(const struct pmix_proc *proc, const char *key, const struct pmix_info *info,
                  size_t count, void (*done)(int status, struct pmix_value *value, void *user),
                  void *user);
    const char *(*error_string)(int status);
};

/* It stays loaded for the life of the process. */
weft_status pmix_library_load(struct pmix_library *library);
