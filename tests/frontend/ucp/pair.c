#include "frontend/ucp/pair.h"

#include <stdlib.h>

struct party a, b;
bool with_wakeup;
const char *const transports[2] = {"sm", "tcp"};
const ucp_request_param_t plain;

void note_send(void *request, ucs_status_t status, void *outcome) {
    note_recv(request, status, &(ucp_tag_recv_info_t){0}, outcome);
}

void note_recv(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *outcome) {
    struct outcome *noted = outcome;
    assert_int_equal(ucp_request_check_status(request), status);
    *noted = (struct outcome){noted->calls + 1, status, *info};
}

void party_open(struct party *party, ucs_thread_mode_t mode) {
    if (test_variant() && *test_variant())
        setenv("UCX_TLS", test_variant(), 1);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                       UCP_FEATURE_STREAM | (with_wakeup ? UCP_FEATURE_WAKEUP : 0),
                           .request_size = sizeof(long)};
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE |
                                                UCP_WORKER_PARAM_FIELD_CLIENT_ID,
                                  .thread_mode = mode,
                                  .client_id = 77};
    assert_int_equal(ucp_init(&params, NULL, &party->context), UCS_OK);
    assert_int_equal(ucp_worker_create(party->context, &worker, &party->worker), UCS_OK);
}

static void note_error(void *party, ucp_ep_h ep, ucs_status_t status) {
    (void)ep;
    ((struct party *)party)->error = status;
}

ucp_ep_h party_connect(struct party *party, ucp_ep_params_t params) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){note_error, party};
    assert_int_equal(ucp_ep_create(party->worker, &params, &party->ep), UCS_OK);
    return party->ep;
}

static void connect_to(struct party *from, const struct party *to) {
    ucp_address_t *address;
    size_t length;
    assert_int_equal(ucp_worker_get_address(to->worker, &address, &length), UCS_OK);
    party_connect(from, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                          .address = address});
    ucp_worker_release_address(to->worker, address);
}

void pair_open(ucs_thread_mode_t mode) {
    party_open(&a, mode);
    party_open(&b, mode);
    connect_to(&a, &b);
    connect_to(&b, &a);
}

void pair_close(void) {
    struct party *parties[] = {&a, &b};
    for (size_t i = 0; i < COUNT_OF(parties); i++) {
        if (parties[i]->worker)
            ucp_worker_destroy(parties[i]->worker);
        if (parties[i]->context)
            ucp_cleanup(parties[i]->context);
        *parties[i] = (struct party){0};
    }
}

void pair_progress(void) {
    if (a.worker)
        ucp_worker_progress(a.worker);
    if (b.worker)
        ucp_worker_progress(b.worker);
}

ucs_status_t finished(ucs_status_ptr_t returned) {
    if (!UCS_PTR_IS_PTR(returned))
        return UCS_PTR_RAW_STATUS(returned);
    PROGRESS_UNTIL(ucp_request_is_completed(returned));
    ucs_status_t status = ucp_request_check_status(returned);
    ucp_request_free(returned);
    return status;
}

char *patterned(size_t size, uint64_t seed) {
    char *bytes = test_alloc(size + 1);
    pattern_fill(bytes, size, seed);
    return bytes;
}
