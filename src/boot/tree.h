/* The links of a tree over a large job's ranks: notices and sealed bodies between a parent and its
 * children. Each rank has a worker for this alone, whose address is its contact. So the tree gets
 * wherever the job's messages will, and leaves nothing behind in the rank's own worker.
 *
 * The first failure stands. It is passed to every neighbour, and so reaches all ranks. */
#pragma once

#include <weft/message.h>

#include "boot/job.h"

enum { TREE_FANOUT = 4, TREE_SEAL = 40 /* what sealing adds to a body */, NOTICE_DATA_MAX = 1024 };

/* Each goes over a link once at most. */
enum notice_kind {
    NOTICE_HELLO,  /* up: the sender is a child */
    NOTICE_READY,  /* down: the parent has the table; the child's struct table_file */
    NOTICE_WANT,   /* up: send the table */
    NOTICE_DONE,   /* up: the whole subtree has it */
    NOTICE_GO,     /* down: all ranks have it */
    NOTICE_FAILED, /* either way: a status, and an error string */
    NOTICE_KINDS
};

struct notice {
    int32_t kind, rank, status;
    char data[NOTICE_DATA_MAX];
};

struct neighbour {
    int rank;
    weft_peer *peer;
    bool heard[NOTICE_KINDS];
    bool told[NOTICE_KINDS];
    weft_op watch, body_send, body_receive, sends[NOTICE_KINDS];
    struct notice outgoing[NOTICE_KINDS];
};

struct tree {
    struct job *job;
    weft_worker *worker;
    weft_address contact, parents_contact;
    struct neighbour parent; /* with no peer at rank 0 */
    struct neighbour children[TREE_FANOUT];
    int child_count;
    int most_children;     /* so many may have been told that this is their parent */
    struct notice ready;   /* as the parent sent it */
    struct notice failure; /* its status is WEFT_OK until there is one */
};

weft_status tree_open(struct tree *tree, struct job *job);
/* Waits a moment for its notices to leave. After it, no buffer of a body is in use. */
void tree_close(struct tree *tree);

/* These three report errors by the next tree_wait(). */
void tree_set_parent(struct tree *tree, int rank, const weft_address *contact);
/* Does nothing for one that has said hello. */
void tree_add_child(struct tree *tree, int rank, const weft_address *contact);
void tree_tell(struct tree *tree, struct neighbour *to, enum notice_kind kind, const void *data,
               size_t size);

/* A body has `size` bytes, and TREE_SEAL more of room. It is sealed in place, under a key from the
 * parent's contact, so what is sealed for one child will do for all. */
void tree_seal(const struct tree *tree, const struct neighbour *to, void *body, uint64_t size);
void tree_send_body(struct tree *tree, struct neighbour *to, const void *body, uint64_t size);
/* Waits for one, and unseals it. */
weft_status tree_receive_body(struct tree *tree, struct neighbour *from, void *body, uint64_t size,
                              uint64_t deadline);

/* Makes progress, and returns once something has happened, `fd` is readable, or the time has come.
 * Gives the failure, if there is one. */
weft_status tree_wait(struct tree *tree, int fd, uint64_t until);
/* The same, but at the deadline it fails for that neighbour's silence. */
weft_status tree_wait_for(struct tree *tree, const struct neighbour *awaited, uint64_t deadline);
/* With the thread's last error string. Returns the failure that stands, and sets its string. */
weft_status tree_fail(struct tree *tree, weft_status status);
