/* Endpoints of the provider, opened through libfabric as a program would. Each node has a fabric
 * and a domain of its own, and every wait makes progress on all nodes of this process. */
#pragma once

#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>

#include "support/test.h"

/* The values of WEFT_TRANSPORTS. */
extern const char *const transports[2];

enum { SMALL = 100, LARGE = 300 * 1000 };

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_av *av;
    struct fid_cq *tx, *rx;
    struct fid_ep *ep;
    uint8_t name[64];
};

/* How the next nodes are opened. wish() gives the hints, to be changed. */
extern struct fi_cq_attr cq_attr;
extern uint64_t cq_flags;
struct fi_info *wish(void);

#define assert_fi(call) check_fi(call, #call, __FILE__, __LINE__)
void check_fi(long result, const char *call, const char *file, int line);
/* Repeats a call while it gives -FI_EAGAIN. */
#define POST(call)                                                                                 \
    do {                                                                                           \
        long result_;                                                                              \
        while ((result_ = (call)) == -FI_EAGAIN)                                                   \
            turn();                                                                                \
        check_fi(result_, #call, __FILE__, __LINE__);                                              \
    } while (0)

/* All but the endpoint. It takes `info`, or with NULL asks with the hints. */
struct node *node_prepare(struct fi_info *info);
/* Makes the endpoint and binds the node's objects to it. */
void node_make_endpoint(struct node *node, struct fi_info *info);
void node_enable(struct node *node);
struct node *node_start(void);
/* Enabled nodes whose address vectors hold them all, in order. */
void nodes_open(int count, struct node **nodes);
void nodes_introduce(int count, struct node **nodes);
/* The pair with the addresses A and B. */
extern struct node *a, *b;
enum { A, B };
void pair_open(void);
void node_close_endpoint(struct node *node);
void nodes_close(void);

void turn(void);
/* The next entry, which must be a success or that error. */
struct fi_cq_err_entry expect(struct fid_cq *cq, int error, const void *context);
void expect_nothing(struct fid_cq *cq);
uint8_t *patterned(size_t size, uint64_t seed);
struct fid_mr *expose(struct node *node, void *memory, size_t size, uint64_t key);
/* Repeats `round` some hundred times, over which the heap must not grow. */
void assert_level_heap(void (*round)(void));
