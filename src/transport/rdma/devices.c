/* Which drivers a context loads, and why it goes without the others. */
#include "transport/rdma/devices.h"

#include <stdio.h>

#include "base/error.h"

static const struct nic_driver *const drivers[NIC_DRIVERS] = {&verbs_driver, &fabric_driver};

static weft_status open_kind(struct nic_devices *devices, const struct settings *settings,
                             size_t kind) {
    if (!(settings->transports & drivers[kind]->bit))
        return error_set(WEFT_ERR_UNSUPPORTED, "%s",
                         settings->encrypt ? "it cannot encrypt, and WEFT_ENCRYPT is on"
                                           : "not in WEFT_TRANSPORTS");
    unsigned count = 0;
    weft_status status = drivers[kind]->open(settings, devices->all + devices->count, &count);
    if (status == WEFT_OK)
        devices->count += count;
    return status;
}

weft_status nic_devices_open(struct nic_devices *devices, const struct settings *settings) {
    char earlier[ERROR_MAX]; /* going without a driver is no error of the caller's */
    (void)snprintf(earlier, sizeof earlier, "%s", weft_last_error());
    /* A vendor's network goes before verbs, which beside it is an emulation or a lesser port. */
    bool fabric_first = settings->transports & TRANSPORT_FABRIC && fabric_hardware_present();
    for (size_t turn = 0; turn < NIC_DRIVERS; turn++) {
        size_t i = turn ^ fabric_first;
        weft_status status = open_kind(devices, settings, i);
        if (status == WEFT_OK)
            continue;
        if (status == WEFT_ERR_INVALID)
            return status;
        if (settings->transports_named && settings->transports & drivers[i]->bit)
            return error_set(status, "WEFT_TRANSPORTS names %s, which cannot work here: %s",
                             drivers[i]->name, weft_last_error());
        (void)snprintf(devices->why_none[i], NOTE_TEXT_MAX, "%s", weft_last_error());
    }
    return error_set(WEFT_OK, "%s", earlier);
}

void nic_devices_close(struct nic_devices *devices) {
    while (devices->count) {
        struct nic_device *device = devices->all[--devices->count];
        device->driver->close(device);
    }
}

void nic_devices_explain(const struct nic_devices *devices, struct notes *notes) {
    for (size_t kind = 0; kind < NIC_DRIVERS; kind++)
        notes_skip(notes, drivers[kind]->name, "%s", devices->why_none[kind]);
}

void nic_devices_describe(const struct nic_devices *devices,
                          void (*visit)(void *user, const weft_fact *fact), void *user) {
    for (size_t kind = 0; kind < NIC_DRIVERS; kind++) {
        char text[NIC_DEVICES_MAX * (sizeof(struct nic_device) + 8)] = "";
        size_t used = 0;
        for (unsigned i = 0; i < devices->count; i++)
            if (devices->all[i]->driver == drivers[kind])
                used +=
                    (size_t)snprintf(text + used, sizeof text - used, "%s%s (%s)", used ? ", " : "",
                                     devices->all[i]->name, devices->all[i]->detail);
        visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, used > 0, drivers[kind]->name, text,
                                 devices->why_none[kind]));
    }
}
