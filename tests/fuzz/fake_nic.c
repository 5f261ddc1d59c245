/* The driver of the targets for links over a NIC. */
#include "fuzz/fake_nic.h"

#include <stdlib.h>

#include "base/error.h"

struct fake_nic {
    struct nic nic;
    struct nic_work *receives;
    struct cursor packet;
    uint64_t token;
    bool has_packet, fails;
};

static struct fake_nic *fake_of(struct nic *nic) {
    return CONTAINER_OF(nic, struct fake_nic, nic);
}

static weft_status nic_open(struct nic_device *device, struct nic **opened) {
    struct fake_nic *fake = calloc(1, sizeof *fake);
    assert_non_null(fake);
    fake->nic = (struct nic){device, .fd = -1, .inject_max = NIC_PACKET, .receive_max = 8};
    *opened = &fake->nic;
    return WEFT_OK;
}

static void nic_close(struct nic *nic) {
    free(fake_of(nic));
}

static weft_status register_mr(struct nic_device *device, const struct nic_range *range,
                               struct nic_memory **memory) {
    (void)device, (void)range;
    *memory = NULL;
    return WEFT_OK;
}

static void release(struct nic_memory *memory) {
    (void)memory;
}

static weft_status path_open(struct nic *nic, struct nic_path **path) {
    if (!*nic->device->name)
        return error_set(WEFT_ERR_SYSTEM, "the device is down");
    *path = malloc(sizeof **path);
    assert_non_null(*path);
    **path = (struct nic_path){.nic = nic, .name_size = 4, .name = "ours"};
    return WEFT_OK;
}

static weft_status connect_path(struct nic_path *path, const uint8_t *name, size_t size) {
    assert_true(path->owner && size <= NIC_NAME_MAX);
    touch(name, size);
    return size ? WEFT_OK : error_set(WEFT_ERR_INVALID, "that is no name");
}

static void path_close(struct nic_path *path) {
    free(path);
}

static struct nic_work *receive(struct nic *nic, struct nic_work *list) {
    for (struct nic_work *work; (work = list); fake_of(nic)->receives = work) {
        list = work->next;
        work->next = fake_of(nic)->receives;
    }
    return NULL;
}

static bool inject(struct nic_path *path, const void *bytes, size_t size) {
    assert_non_null(path->owner);
    touch(bytes, size);
    return true;
}

static unsigned poll_nic(struct nic *nic, struct nic_event *events, unsigned most) {
    struct fake_nic *fake = fake_of(nic);
    (void)most;
    if (!fake->has_packet || !fake->receives)
        return 0;
    *events = (struct nic_event){.work = fake->receives, .size = 8 + fake->packet.left};
    events->error = fake->fails ? "it was cut short" : NULL;
    fake->receives = fake->receives->next;
    struct cursor out = cursor_over(events->work->bytes, events->size);
    cursor_put(&out, fake->token, 8);
    cursor_write(&out, fake->packet.at, fake->packet.left);
    fake->has_packet = false;
    return 1;
}

const struct nic_driver fake_driver = {.name = "fake",
                                       .register_mr = register_mr,
                                       .release = release,
                                       .nic_open = nic_open,
                                       .nic_close = nic_close,
                                       .path_open = path_open,
                                       .connect = connect_path,
                                       .path_close = path_close,
                                       .receive = receive,
                                       .inject = inject,
                                       .poll = poll_nic};

void fake_nic_deliver(struct nic_link *link, struct cursor packet, bool fails, bool away) {
    struct fake_nic *fake = fake_of(link->port->nic);
    fake->packet = packet;
    fake->token = link->token;
    fake->fails = fails;
    for (fake->has_packet = true; fake->has_packet;)
        (void)(away ? nic_poll_drivers(link->links, true) : nic_poll(&link->links->iface));
}
