/* Settings, as one context holds them. They do not change after settings_load(). */
#pragma once

#include <weft/core.h>

#include "base/common.h"

/* The bits of WEFT_TRANSPORTS that code outside transport/table.c has to name. */
enum {
    TRANSPORT_SHM = 1 << 0,
    TRANSPORT_TCP = 1 << 1,
    TRANSPORT_VERBS = 1 << 2,
    TRANSPORT_FABRIC = 1 << 3
};

/* A word of WEFT_TRANSPORTS. */
struct transport_name {
    const char *name;
    uint64_t bit;
};

enum { TRANSPORT_BITS = 16 };

/* The names that WEFT_TRANSPORTS takes, best first. */
struct transport_names {
    struct transport_name words[TRANSPORT_BITS];
    size_t count;
    uint64_t encrypting; /* the bits of those that WEFT_ENCRYPT allows */
};

/* Defined by transport/table.c. */
struct transport_names transport_table_names(void);

enum shm_copy { SHM_COPY_AUTO, SHM_COPY_DIRECT, SHM_COPY_PIPELINE };
enum encryption { ENCRYPT_AUTO, ENCRYPT_ON, ENCRYPT_OFF };
enum zero_copy { ZERO_COPY_AUTO, ZERO_COPY_ON, ZERO_COPY_OFF };

struct port_range {
    uint16_t first, last; /* both 0 for any port */
};

/* Strings are NULL when unset. */
struct settings {
    uint64_t transports;    /* WEFT_TRANSPORTS, default all; "self" is accepted and always on */
    bool transports_named;  /* so one that cannot work is an error, not a fallback */
    char *interfaces;       /* WEFT_INTERFACES: names or patterns with commas, best first */
    char *verbs_devices;    /* WEFT_VERBS_DEVICES: as WEFT_INTERFACES */
    int verbs_gid;          /* WEFT_VERBS_GID; -1 when unset */
    int verbs_pkey;         /* WEFT_VERBS_PKEY; -1 when unset */
    int verbs_level;        /* WEFT_VERBS_SL */
    int verbs_class;        /* WEFT_VERBS_TRAFFIC_CLASS */
    char *fabric_provider;  /* WEFT_FABRIC_PROVIDER */
    int zero_copy;          /* WEFT_ZERO_COPY: enum zero_copy, default auto */
    struct port_range port; /* WEFT_PORT: "7000" or "7000-7099" */
    char *advertise;        /* WEFT_ADVERTISE: "host" or "host:port" to put in addresses */
    char *key;              /* WEFT_KEY: 16 or more characters; a secret */
    int encryption;         /* WEFT_ENCRYPT: enum encryption, default auto */
    bool encrypt;           /* it is on: then `transports` has only those that encrypt */
    int log;                /* WEFT_LOG: enum log_level, default warn */
    char *trace;            /* WEFT_TRACE: the file for a trace */
    uint64_t warn_ns;       /* WEFT_WARN_AFTER, default 60 s; 0 for never */
    bool async_progress;    /* WEFT_ASYNC_PROGRESS, default off */
    bool cma;               /* WEFT_CMA, default on */
    int shm_copy;           /* WEFT_SHM_COPY: enum shm_copy, default auto */
    uint64_t budget;        /* WEFT_BUDGET: bytes of unmatched messages, default 64M, least 1M */
    bool budget_named;      /* so it never grows */
    uint64_t keepalive_ns;  /* WEFT_KEEPALIVE, default 30 s, least 1 s */
    uint64_t connect_ns;    /* WEFT_CONNECT_TIMEOUT, default 30 s */
    uint64_t linger_ns;     /* WEFT_LINGER, default 10 s */
    bool linger_named;      /* so it bounds the wait for trusted peers too */
    uint64_t join_ns;       /* WEFT_JOIN_TIMEOUT, default 120 s */
    int rank, size;         /* WEFT_RANK, WEFT_SIZE; -1 when unset */
    int label;              /* for people: the rank by that or by a launcher's variable, or -1 */
    int restarts;           /* WEFT_RESTARTS; -1 when unset */
    char *meet;             /* WEFT_MEET */
    char *tuning;           /* WEFT_TUNING: a file that overrides the table of collectives */
    int mpi_collectives;    /* WEFT_MPI_COLLECTIVES, which only the MPI front end reads */
    bool nccl;              /* WEFT_NCCL, default off */
    char *config;           /* WEFT_CONFIG: the ini file */
};

/* `given` and `file` are those of weft_context_args. Sets the log level. Leaves nothing to free
 * after an error. */
weft_status settings_load(struct settings *settings, const char *const *given, const char *file);
void settings_free(struct settings *settings);

/* From its kind, whether it is active, its name, its value and its note. */
#define CONTEXT_FACT(...) (&(weft_fact){__VA_ARGS__, .subject = ""})
void settings_describe(const struct settings *settings,
                       void (*visit)(void *user, const weft_fact *fact), void *user);
