/* Two UCP workers in one thread, with an endpoint each to the other. */
#pragma once

#include <ucp/api/ucp.h>

#include "support/test.h"

struct party {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucs_status_t error; /* what an error handler was told */
};

/* What a request's callback was told. */
struct outcome {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

extern struct party a, b;
extern bool with_wakeup; /* set it before opening */
extern const char *const transports[2];
extern const ucp_request_param_t plain;

#define PARAM(mask, ...) (&(ucp_request_param_t){.op_attr_mask = (mask), __VA_ARGS__})
#define NOTED (UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
void note_send(void *request, ucs_status_t status, void *outcome);
void note_recv(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *outcome);

/* On the transport of the test's variant, if it has one. */
void party_open(struct party *party, ucs_thread_mode_t mode);
/* With an error handler. `params` says where to. */
ucp_ep_h party_connect(struct party *party, ucp_ep_params_t params);
void pair_open(ucs_thread_mode_t mode);
/* Closes what is open. */
void pair_close(void);
void pair_progress(void);
#define PROGRESS_UNTIL(condition)                                                                  \
    while (!(condition))                                                                           \
    pair_progress()
/* Waits for what a call returned, frees it, and gives its status. */
ucs_status_t finished(ucs_status_ptr_t returned);
#define assert_done(returned) assert_int_equal(finished(returned), UCS_OK)
/* `size` bytes of the seed's pattern. */
char *patterned(size_t size, uint64_t seed);
