/* The directory: a segment in which local peers look up a context's allocated regions by key. It is
 * a hash table with chains. The owner changes it under the regions' lock. Peers only read it, and
 * never wait for the owner, which may be stopped at any point. */
#pragma once

#include <stdatomic.h>

#include "cm/cm.h"
#include "proto/rma/heap.h"

#define DIRECTORY_TOKEN 0x7a3c1f0e5d9b8264U

enum { DIRECTORY_BUCKETS = 8191 };

struct directory_entry {
    /* An even number that no other region ever has. It is one more from the start of the region's
     * revocation or close, and 0 once the owner has no more use for the memory. */
    _Alignas(64) _Atomic uint64_t serial;
    _Atomic uint64_t key, length;
    _Atomic uint64_t chunk_offset, chunk_size, offset;
    _Atomic uint32_t file, read_only, denied;
    _Atomic uint32_t next; /* the index of an entry, or 0 */
};

struct directory {
    struct exit_mark owner;
    _Atomic uint64_t cma_token_address; /* in the owner's memory, or 0: see cma.h */
    _Atomic uint64_t size;              /* how much of the segment to map; it only grows */
    /* The low half is the index of the chain's first entry. The high half counts its changes. */
    _Atomic uint64_t buckets[DIRECTORY_BUCKETS];
    struct directory_entry entries[]; /* the first is not used */
};

static inline size_t directory_bucket(uint64_t key) {
    return hash_u64(key) % DIRECTORY_BUCKETS;
}

/* What an entry says. */
struct listing {
    uint32_t index;
    uint64_t serial;
    uint64_t key, length, denied;
    struct place place;
};

/* ---- The owner, with the regions' lock held ---- */

/* Makes the directory and offers it, unless the context has one. */
weft_status directory_open(weft_context *context);
/* Sets the listing's index, and picks the entry's serial. */
weft_status directory_add(struct regions *regions, struct listing *listing);
/* Peers no longer find it, and those that have it see that it is closed. */
void directory_remove(struct regions *regions, uint32_t index);
/* After that: the region's memory is no longer needed, and nor is the entry. */
void directory_release(struct regions *regions, uint32_t index);
/* Needs no lock. */
void directory_free(struct regions *regions);

/* ---- Peers ---- */

/* Maps as much as is in use, for reading. */
weft_status directory_map(int fd, const struct directory **directory, uint64_t *size);

enum lookup { LOOKUP_FOUND, LOOKUP_ABSENT, LOOKUP_NOT_MAPPED };

/* `size` is what has been mapped, and the last result means that it is too little. The result
 * holds for as long as the key's bucket stays `*bucket`. */
enum lookup directory_find(const struct directory *directory, uint64_t size, uint64_t key,
                           struct listing *listing, uint64_t *bucket);
