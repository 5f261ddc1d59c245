/* Loads libfabric without letting it change the process, and picks a provider and its domains. */
#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <net/if.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "cm/netif.h"
#include "transport/rdma/nic.h"

#ifndef WITH_LIBFABRIC

bool fabric_hardware_present(void) {
    return false;
}

static weft_status refuse(const struct settings *settings,
                          struct nic_device *devices[NIC_DEVICES_MAX], unsigned *count) {
    (void)settings, (void)devices;
    *count = 0;
    return error_set(WEFT_ERR_UNSUPPORTED,
                     "Weft was built without libfabric's headers; install them, and build again");
}

const struct nic_driver fabric_driver = {.name = "fabric", .bit = TRANSPORT_FABRIC, .open = refuse};

#else
#include "transport/rdma/fabric.h"

#define SONAME "libfabric.so.1"
/* They reach no other host, and a killed process leaves their files and locks behind. */
#define LOCAL_PROVIDERS "shm,sm2"

enum { PACKET_MAX = 32 << 10, ACCESS_MAX = 1 << 30 };

struct fabric_library libfabric;

/* Whether it has any of these files, that `fits` unless that is NULL. */
static bool sysfs_has(const char *files, bool (*fits)(const char *path)) {
    glob_t found;
    char pattern[PATH_MAX];
    const char *sysfs = secure_getenv("SYSFS_PATH"); /* as for verbs */
    (void)snprintf(pattern, sizeof pattern, "%s/%s", sysfs ? sysfs : "/sys", files);
    bool any = false;
    if (!glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &found))
        for (size_t i = 0; i < found.gl_pathc && !any; i++)
            any = !fits || fits(found.gl_pathv[i]);
    globfree(&found);
    return any;
}

/* Slingshot, EFA, usNIC and Omni-Path. The last has verbs too, but only in software. */
bool fabric_hardware_present(void) {
    return sysfs_has("{class/cxi/cxi*,bus/pci/drivers/{efa,hfi1}/*:*,class/infiniband/usnic*}",
                     NULL);
}

/* Our verbs do not speak iWARP. That of siw is software, and no gain over TCP. */
static bool is_iwarp_adapter(const char *node_type) {
    char text[16] = "";
    FILE *file = strstr(node_type, "/infiniband/siw") ? NULL : fopen(node_type, "re");
    bool is = file && fgets(text, sizeof text, file) && strstr(text, ": RNIC");
    if (file)
        (void)fclose(file);
    return is;
}

/* ---- Leaving the process as it was ---- */

static struct {
    pthread_mutex_t lock;
    sigset_t mask;
    struct sigaction actions[SIGSYS + 1];
} guard = {.lock = PTHREAD_MUTEX_INITIALIZER};

void fabric_guard_begin(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_mutex_lock(&guard.lock);
    pthread_sigmask(SIG_SETMASK, &all, &guard.mask);
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &guard.actions[number]);
}

void fabric_guard_end(void) {
    for (int number = 1; number <= SIGSYS; number++) {
        struct sigaction now;
        if (!sigaction(number, NULL, &now) && now.sa_handler != guard.actions[number].sa_handler)
            sigaction(number, &guard.actions[number], NULL);
    }
    pthread_sigmask(SIG_SETMASK, &guard.mask, NULL);
    pthread_mutex_unlock(&guard.lock);
}

/* Only the environment sets libfabric's defaults. Other threads may be reading that, so they are
 * shown a copy, which is never freed. The user's own values come first in it, and win. */
static char **environment_with_defaults(void) {
    static char **copy;
    char *const added[] = {
        /* The cache of registrations patches mmap and its kin, and keeps closed keys alive. */
        "FI_MR_CACHE_MONITOR=disabled", "FI_MR_CACHE_MAX_COUNT=0",
        /* Older udp writes over its queue of 2,048 completions when that is full, and rxd's own
         * window of 128 datagrams fills it with 16 peers, living or dead. */
        libfabric.version() < FI_VERSION(2, 4) ? "FI_OFI_RXD_MAX_UNACKED=16" : NULL, NULL};
    size_t count = 0;
    while (environ && environ[count])
        count++;
    if (!(copy = malloc(count * sizeof *copy + sizeof added)))
        return environ;
    for (size_t i = 0; i < count + COUNT_OF(added); i++)
        copy[i] = i < count ? environ[i] : added[i - count];
    return copy;
}

/* Symbols come from the library itself, and so pass by the fi_getinfo that `weft exec` preloads. */
static weft_status load(void) {
    static const char *const names[] = {"fi_getinfo", "fi_freeinfo", "fi_dupinfo",
                                        "fi_fabric",  "fi_version",  "fi_strerror"};
    void *symbols[COUNT_OF(names)];
    _Static_assert(sizeof symbols == sizeof libfabric, "a name for each function");
    if (libfabric.getinfo)
        return WEFT_OK;
    void *handle = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return error_set(WEFT_ERR_UNSUPPORTED, "libfabric does not load (%s); install it",
                         dlerror());
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!(symbols[i] = dlsym(handle, names[i])))
            return error_set(WEFT_ERR_UNSUPPORTED, SONAME " lacks %s", names[i]);
    memcpy(&libfabric, symbols, sizeof symbols);
    char **own = environ;
    char **shown = environ = environment_with_defaults();
    struct fi_info *providers = NULL;
    libfabric.getinfo(FI_VERSION(1, 5), NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers);
    libfabric.freeinfo(providers);
    if (environ == shown)
        environ = own;
    return WEFT_OK;
}

/* ---- Choosing ---- */

static struct fi_info *ask(const char *provider, uint64_t caps) {
    struct fi_info *hints = libfabric.dupinfo(NULL);
    struct fi_info *offers = NULL;
    if (!hints)
        return NULL;
    hints->caps = caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = PACKET_MAX;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                  FI_MR_ENDPOINT | FI_MR_HMEM;
    hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
    uint32_t version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    if (libfabric.getinfo((uint32_t)min_u64(version, libfabric.version()), NULL, NULL, 0, hints,
                          &offers))
        offers = NULL;
    libfabric.freeinfo(hints);
    return offers;
}

static bool is_suitable(const struct fi_info *offer, const struct settings *settings) {
    const char *provider = offer->fabric_attr->prov_name;
    const char *domain = offer->domain_attr->name;
    const struct sockaddr *source = offer->src_addr;
    /* Unless it is named, a provider must do better than our own TCP. */
    const char *shunned = settings->fabric_provider ? "weft,weft;*"
                          : settings->transports_named
                              ? "weft,weft;*,sockets,*mrail*"
                              : "weft,weft;*,sockets,*mrail*,tcp*,udp*,net*";
    if (pattern_position(shunned, provider) >= 0 ||
        pattern_position(LOCAL_PROVIDERS, provider) >= 0)
        return false;
    if (offer->addr_format == FI_SOCKADDR_IN6 && source) {
        union ip ip = ip_from_socket(source);
        if (ip_is_link_local(&ip)) /* its scope means nothing on another host */
            return false;
    }
    return !settings->interfaces || !if_nametoindex(domain) ||
           pattern_position(settings->interfaces, domain) >= 0;
}

/* A further rail is another device of the first's provider. Interfaces count only when named. */
static bool is_further(const struct fi_info *offer, const struct settings *settings,
                       struct nic_device *const *devices, unsigned count) {
    for (unsigned i = 0; i < count; i++) {
        const struct fi_info *taken = fabric_device_of(devices[i])->info;
        if (strcmp(taken->fabric_attr->prov_name, offer->fabric_attr->prov_name) != 0 ||
            taken->addr_format != offer->addr_format ||
            !strcmp(taken->domain_attr->name, offer->domain_attr->name))
            return false;
    }
    return !count || (if_nametoindex(offer->domain_attr->name) ? settings->interfaces != NULL
                                                               : offer->nic != NULL);
}

static uint64_t network_of(const struct fi_info *info) {
    uint64_t network = hash_u64((uint64_t)info->addr_format << 32 | info->ep_attr->protocol);
    for (const char *at = info->fabric_attr->prov_name; *at; at++)
        network = hash_u64(network ^ (uint8_t)*at);
    return network;
}

static weft_status device_open(const struct fi_info *offer, struct nic_device **opened) {
    struct fabric_device *own = calloc(1, sizeof *own);
    if (!own || !(own->info = libfabric.dupinfo(offer))) {
        free(own);
        return error_no_memory("a device");
    }
    const struct fi_info *info = own->info;
    struct nic_device *device = &own->device;
    const char *provider = info->fabric_attr->prov_name;
    int error = libfabric.fabric(info->fabric_attr, &own->fabric, NULL);
    if (error) {
        error_write("libfabric's provider %s does not open: %s", provider,
                    libfabric.strerror(-error));
        own->fabric = NULL;
        fabric_device_close(device);
        return WEFT_ERR_UNSUPPORTED;
    }
    *device = (struct nic_device){
        .driver = &fabric_driver,
        .network = network_of(info),
        .max_access = info->caps & FI_RMA ? min_u64(info->ep_attr->max_msg_size, ACCESS_MAX) : 0,
        .manual = true,
        .in_software = !(info->domain_attr->mr_mode & (FI_MR_ALLOCATED | FI_MR_ENDPOINT))};
    (void)snprintf(device->name, sizeof device->name, "%s/%s", provider, info->domain_attr->name);
    (void)snprintf(device->detail, sizeof device->detail, "libfabric %u.%u, fabric %s, %s",
                   FI_MAJOR(libfabric.version()), FI_MINOR(libfabric.version()),
                   info->fabric_attr->name, device->max_access ? "with RMA" : "no RMA");
    *opened = device;
    return WEFT_OK;
}

static weft_status choose(const struct settings *settings, struct nic_device **devices,
                          unsigned *count) {
    static const uint64_t caps[] = {FI_MSG | FI_RMA | FI_HMEM, FI_MSG | FI_RMA, FI_MSG};
    const char *named = settings->fabric_provider;
    const char *filter = getenv("FI_PROVIDER");
    error_write("libfabric offers no %s%s with reliable endpoints%s%s%s; see `fi_info -t FI_EP_RDM`"
                ", and WEFT_FABRIC_PROVIDER",
                named ? "usable provider " : "other provider than Weft's own", named ? named : "",
                settings->interfaces ? " on WEFT_INTERFACES" : "",
                filter ? ", under FI_PROVIDER=" : "", filter ? filter : "");
    /* Device memory slows some providers, so it is asked for only where a program may have some. */
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (cuda)
        dlclose(cuda);
    for (size_t i = !cuda; i < COUNT_OF(caps) && !*count; i++) {
        struct fi_info *offers = ask(named, caps[i]);
        for (struct fi_info *at = offers; at && *count < NIC_DEVICES_MAX; at = at->next)
            if (is_suitable(at, settings) && is_further(at, settings, devices, *count))
                *count += device_open(at, &devices[*count]) == WEFT_OK;
        libfabric.freeinfo(offers);
    }
    return *count ? WEFT_OK : WEFT_ERR_UNSUPPORTED;
}

weft_status fabric_devices_open(const struct settings *settings,
                                struct nic_device *devices[NIC_DEVICES_MAX], unsigned *count) {
    *count = 0;
    const char *named = settings->fabric_provider;
    if (named && pattern_position(LOCAL_PROVIDERS, named) >= 0)
        return error_set(WEFT_ERR_INVALID,
                         "WEFT_FABRIC_PROVIDER: Weft does not run on libfabric's provider %s; "
                         "unset it, and have shm in WEFT_TRANSPORTS for peers on this host",
                         named);
    if (!settings->transports_named && !named && !fabric_hardware_present() &&
        !sysfs_has("class/infiniband/*/node_type", is_iwarp_adapter))
        return error_set(
            WEFT_ERR_UNSUPPORTED,
            "no NIC here needs libfabric; name it in WEFT_TRANSPORTS to use it anyway");
    fabric_guard_begin();
    weft_status status = load();
    if (status == WEFT_OK)
        status = choose(settings, devices, count);
    fabric_guard_end();
    return status;
}

void fabric_device_close(struct nic_device *device) {
    struct fabric_device *own = fabric_device_of(device);
    if (own->fabric)
        fi_close(&own->fabric->fid);
    libfabric.freeinfo(own->info);
    free(own);
}

#endif
