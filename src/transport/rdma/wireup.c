/* Setting a link up, on the async thread, so that it waits for neither owner. Both sides list
 * their devices and pair them alike. For each pair in turn they swap names, connect, and send a
 * probe. If none works, both have read all out-of-band messages, and the socket can still carry TCP
 * frames. */
#include <sodium.h>
#include <stdio.h>

#include "base/error.h"
#include "transport/rdma/link.h"

#define PROBE_WAIT (3 * SECOND) /* while there is another way to try */

struct offer {
    uint32_t driver, subnet;
    uint64_t network;
};

static void make_offers(const struct nic_devices *devices, struct offer *offers) {
    for (unsigned i = 0; i < devices->count; i++)
        offers[i] = (struct offer){devices->all[i]->driver->bit, devices->all[i]->subnet,
                                   devices->all[i]->network};
}

void nic_setup_begin(struct nic_link *link) {
    const struct nic_devices *devices = link->links->devices;
    struct offer offers[NIC_ALL_MAX];
    make_offers(devices, offers);
    link->expected = OOB_DEVICES;
    link->due = clock_after(clock_now(), link->poll_set->settings->connect_ns);
    nic_send_oob(link, OOB_DEVICES, devices->count, offers, devices->count * sizeof offers[0]);
}

/* Each of the active side's devices gets the other side's best that is left. Those that share a
 * subnet choose first. */
static void pair_devices(struct nic_link *link) {
    const struct nic_devices *devices = link->links->devices;
    bool active = link->connection->active;
    struct offer offers[2][NIC_ALL_MAX], *first = offers[!active], *second = offers[active];
    unsigned counts[2] = {devices->count, (unsigned)min_u64(link->oob_message.value, NIC_ALL_MAX)};
    struct nic_device *ours[NIC_ALL_MAX] = {NULL}; /* in the active side's order */
    unsigned taken = 0;
    make_offers(devices, offers[0]);
    memcpy(offers[1], link->oob_message.bytes, sizeof offers[1]);
    for (int any_subnet = 0; any_subnet < 2; any_subnet++) {
        for (unsigned i = 0; i < counts[!active]; i++) {
            for (unsigned j = 0; j < counts[active] && !ours[i]; j++) {
                if (!(taken >> j & 1) && first[i].driver == second[j].driver &&
                    first[i].network == second[j].network &&
                    (any_subnet || first[i].subnet == second[j].subnet)) {
                    taken |= 1U << j;
                    ours[i] = devices->all[active ? i : j];
                }
            }
        }
    }
    for (unsigned i = 0; i < NIC_ALL_MAX; i++)
        if (ours[i])
            link->pairs[link->pair_count++] = ours[i];
}

static void hand_over(struct nic_link *link) {
    link->due = NEVER;
    cm_worker_announce(link->poll_set->transports.cm_worker, link->connection);
}

void nic_setup_abort(struct nic_link *link, weft_status status, const char *why) {
    if (why)
        (void)snprintf(link->why, sizeof link->why, "%s", why);
    link->status = status;
    link->state = NIC_FAILED;
    if (why) /* the socket is of no use to another transport */
        link->connection->transports = link->links->iface.bits;
    nic_drop_path(link);
    cm_worker_unwatch(link->connection);
    hand_over(link);
}

static void note_failure(struct nic_link *link, weft_status status) {
    if (status != WEFT_OK)
        nic_fail(link, weft_last_error());
}

static weft_status open_path(struct nic_link *link) {
    weft_status status = nic_port_get(link->links, link->pairs[link->pair], &link->port);
    if (status == WEFT_OK)
        status = link->port->driver->path_open(link->port->nic, &link->path);
    if (status != WEFT_OK)
        return status;
    link->path->owner = link;
    randombytes_buf(&link->token, sizeof link->token);
    return map_put(&link->links->by_token, link->token, link) ? WEFT_OK : error_no_memory("a link");
}

static void try_pair(struct nic_link *link) {
    if (link->pair == link->pair_count) {
        if (!link->pair_count)
            (void)snprintf(link->why, sizeof link->why, "%s", NO_COMMON_TRANSPORT);
        nic_setup_abort(link, WEFT_ERR_UNREACHABLE, NULL);
        return;
    }
    link->status = WEFT_OK;
    link->probed = link->result_sent = link->result_received = false;
    link->expected = OOB_NAME;
    link->due = clock_after(clock_now(), link->poll_set->settings->connect_ns);
    note_failure(link, open_path(link));
    nic_send_oob(link, OOB_NAME, link->token, link->path ? link->path->name : NULL,
                 link->path ? link->path->name_size : 0);
}

void nic_setup_check(struct nic_link *link, uint64_t now) {
    if (link->expected == OOB_PROBE_RESULT && !link->result_sent) {
        if (now >= link->due && !link->probed)
            nic_fail(link, "no packet gets through; check the network, its MTU and the addresses");
        link->result_sent = link->probed || link->status != WEFT_OK;
        if (link->result_sent) {
            link->approved = link->status == WEFT_OK;
            link->due = clock_after(now, link->poll_set->settings->connect_ns);
            nic_send_oob(link, OOB_PROBE_RESULT, 0, NULL, 0);
        }
    } else if (now >= link->due) {
        nic_setup_abort(link, LINK_SILENT, "it did not answer within WEFT_CONNECT_TIMEOUT");
        return;
    }
    if (!link->result_sent || !link->result_received)
        return;
    if (link->approved && !link->oob_message.failed) {
        link->state = NIC_WAITING;
        hand_over(link);
        if (link->status !=
            WEFT_OK) /* since our OOB_PROBE_RESULT, on which the other side relies */
            link->due = now;
    } else {
        nic_drop_path(link);
        link->pair++;
        try_pair(link);
    }
}

void nic_setup_on_oob(struct nic_link *link) {
    struct oob_message *oob_message = &link->oob_message;
    if (oob_message->kind == OOB_END) {
        nic_setup_abort(link, WEFT_ERR_PEER_CLOSED, "that worker has closed");
        return;
    }
    if (oob_message->kind != link->expected || link->result_received ||
        oob_message->size > NIC_NAME_MAX) {
        nic_setup_abort(link, WEFT_ERR_UNREACHABLE, "its answer makes no sense");
        return;
    }
    if (oob_message->failed && link->status == WEFT_OK) {
        link->status = LINK_BROKEN;
        (void)snprintf(link->why, sizeof link->why, "on its side, %.220s", oob_message->bytes);
    }
    if (oob_message->kind == OOB_DEVICES) {
        pair_devices(link);
        try_pair(link);
    } else if (oob_message->kind == OOB_NAME) {
        link->peer_token = oob_message->value;
        link->expected = OOB_CONNECTED;
        if (link->status == WEFT_OK)
            note_failure(link, link->port->driver->connect(
                                   link->path, (uint8_t *)oob_message->bytes, oob_message->size));
        nic_send_oob(link, OOB_CONNECTED, 0, NULL, 0);
    } else if (oob_message->kind == OOB_CONNECTED) {
        link->expected = OOB_PROBE_RESULT;
        if (nic_may_fall_back(link) || link->pair + 1 < link->pair_count)
            link->due = min_u64(link->due, clock_now() + PROBE_WAIT);
        if (link->status == WEFT_OK)
            nic_send_probe(link);
    } else {
        link->result_received = true;
    }
    if (link->state == NIC_SETTING_UP)
        nic_setup_check(link, clock_now());
}
