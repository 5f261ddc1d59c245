/* A context's devices of every driver, best first. They do not change after opening. */
#pragma once

#include "base/notes.h"
#include "transport/rdma/nic.h"

enum { NIC_DRIVERS = 2, NIC_ALL_MAX = NIC_DRIVERS * NIC_DEVICES_MAX };

struct nic_devices {
    unsigned count;
    struct nic_device *all[NIC_ALL_MAX];
    char why_none[NIC_DRIVERS][NOTE_TEXT_MAX]; /* for each driver; empty if it has devices */
};

/* After an error too, end with nic_devices_close(). */
weft_status nic_devices_open(struct nic_devices *devices, const struct settings *settings);
void nic_devices_close(struct nic_devices *devices);
/* For a context with no device: why each driver has none. */
void nic_devices_explain(const struct nic_devices *devices, struct notes *notes);
void nic_devices_describe(const struct nic_devices *devices,
                          void (*visit)(void *user, const weft_fact *fact), void *user);
