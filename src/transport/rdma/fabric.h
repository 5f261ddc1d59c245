/* What the parts of the driver on libfabric share: fabric_device.c loads the library and picks
 * providers, and fabric.c has the endpoints. */
#pragma once

#include <signal.h>

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

#include "transport/rdma/nic.h"

/* All else in libfabric's headers is inline. */
extern struct fabric_library {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_version) *version;
    __typeof__(fi_strerror) *strerror;
} libfabric;

struct fabric_device {
    struct nic_device device;
    struct fi_info *info;
    struct fid_fabric *fabric;
};

static inline struct fabric_device *fabric_device_of(struct nic_device *device) {
    return CONTAINER_OF(device, struct fabric_device, device);
}

/* Providers install signal handlers and start threads as they load and as they open objects. Those
 * calls go between these two, which put the handlers back and have the threads block signals. */
void fabric_guard_begin(void);
void fabric_guard_end(void);

weft_status fabric_devices_open(const struct settings *settings,
                                struct nic_device *devices[NIC_DEVICES_MAX], unsigned *count);
void fabric_device_close(struct nic_device *device);
