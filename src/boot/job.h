/* Finding the other ranks of a job. Each bootstrap method is an allgather of modex entries that
 * also tells a process its rank and the job's size. */
#pragma once

#include "base/clock.h"
#include "base/settings.h"

/* How long after the deadline a rank still waits for word from the others. */
#define JOB_GRACE (2 * SECOND)

/* Up to so many ranks, each gets every entry from the launcher or from rank 0. That is quickest for
 * few, and takes work in proportion to their number. More use allgather.h. */
enum { JOB_DIRECT_MAX = 16 };

enum { MODEX_VERSION = 2 }; /* launchers hold a modex entry under a key that has this in it */

/* What each rank tells all the others. It travels as it is. */
struct modex_entry {
    weft_address address;
    int32_t package; /* from topology_own_package() */
};

_Static_assert(sizeof(struct modex_entry) == 68, "a modex entry has no padding");

struct job {
    const struct settings *settings;
    weft_context *context;
    struct modex_entry mine;
    uint64_t deadline;
    /* The results. */
    int rank, size;
    struct modex_entry *modex_entries;
    uint64_t mapped; /* the size of their mapping, which the host shares; 0 if they are allocated */
    struct {
        uint64_t requests;        /* to the launcher or the meeting point */
        uint64_t messages, bytes; /* sent and received, between ranks */
    } counts;
};

struct boot_method {
    const char *name;
    /* Calls job_place(), and fills in the others' modex entries. */
    weft_status (*gather)(struct job *job);
};

extern const struct boot_method boot_by_settings, boot_by_torchrun, boot_by_pmix, boot_by_pmi;
/* For launchers that give a rank and a size, and no service to go with them. */
extern const struct boot_method boot_by_open_mpi_numbers, boot_by_pmi_numbers,
    boot_by_slurm_numbers;

/* Uses the method of the innermost launcher, or else makes a job of one. On WEFT_OK the caller
 * calls job_free(). */
weft_status job_find(weft_context *context, const struct modex_entry *mine, struct job *job);
void job_free(struct job *job);

/* ---- For the methods ---- */

/* Checks the two numbers, whose sources the names give, and makes room for the modex entries. */
weft_status job_place(struct job *job, const char *rank_name, long rank, const char *size_name,
                      long size);
/* The same, from two variables of the environment. */
weft_status job_place_by(struct job *job, const char *rank_name, const char *size_name);
/* The timeout, naming each rank whose modex entry is still all zeros. */
weft_status job_name_missing(const struct job *job);
/* The error for a rank that passed a launcher's barrier without leaving a modex entry. */
weft_status job_no_modex_entry(int rank);
bool job_has(const struct job *job, int rank);

/* A variable of the environment; NULL if it is unset or empty. */
const char *variable(const char *name);
/* One that must hold a number from 0 to `most`. */
weft_status variable_number(const char *name, long most, long *number);
/* poll() for one descriptor, or for none if it is negative. False once the deadline has come. */
bool await_fd(int fd, short events, uint64_t deadline);
/* Writes all the bytes to a socket. False if the connection broke or the deadline came. */
bool send_all(int fd, const void *bytes, size_t size, uint64_t deadline);
/* The time left, as poll() takes it. */
int milliseconds_until(uint64_t deadline);
