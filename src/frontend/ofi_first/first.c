/* Preloaded by `weft exec`, this makes Weft the answer to a program that names no provider.
 * FI_PROVIDER would do that too, but it hides the other providers from the whole process.
 * It links no libfabric, which would take the place of the program's own. */
#include <dlfcn.h>
#include <stdlib.h>

#include <rdma/fabric.h>

#include "frontend/mpi_tags.h"

/* A script that runs under `weft exec`, such as Intel MPI's vars.sh, may set FI_PROVIDER_PATH anew,
 * and Intel's libfabric does not get to a folder behind its own. So each process puts the
 * provider's folder first, which is ../libfabric from this library's. */
__attribute__((constructor)) static void offer_provider(void) {
    Dl_info info;
    const char *known = getenv("FI_PROVIDER_PATH");
    const char *slash =
        known && dladdr(offer_provider, &info) ? strrchr(info.dli_fname, '/') : NULL;
    const char *above =
        slash ? memrchr(info.dli_fname, '/', (size_t)(slash - info.dli_fname)) : NULL;
    if (!above)
        return;
    int mark = *known == '@'; /* which asks for the order of the list, and must stay in front */
    char *list;
    if (asprintf(&list, "%.*s%.*s/libfabric:%s", mark, known, (int)(above - info.dli_fname),
                 info.dli_fname, known + mark) < 0)
        return;
    size_t ours = strcspn(list, ":");
    if (strcspn(known, ":") != ours || strncmp(known, list, ours) != 0)
        setenv("FI_PROVIDER_PATH", list, 1);
    free(list);
}

/* Open MPI tries mtl/ofi even if it is going to take pml/ucx. Starting libfabric's providers for
 * that would take longer than all the rest of MPI_Init(). */
static bool asks_in_vain(const void *caller, const struct fi_info *hints) {
    const bool *ruled_out = dlsym(RTLD_DEFAULT, "weft_ucp_rules_out_mtl");
    return ruled_out && *ruled_out && hints && (hints->caps & FI_TAGGED) &&
           mpi_family_of(caller) == OPEN_MPI;
}

typedef int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **info);

static int ask_weft(getinfo *ask, uint32_t version, const char *node, const char *service,
                    uint64_t flags, const struct fi_info *hints, struct fi_info **info) {
    struct fi_info named = hints ? *hints : (struct fi_info){0};
    struct fi_fabric_attr fabric =
        named.fabric_attr ? *named.fabric_attr : (struct fi_fabric_attr){0};
    /* Other flags come from libfabric's own layers, or ask for the list of providers. */
    if (fabric.prov_name || (flags & ~(FI_SOURCE | FI_NUMERICHOST)))
        return -FI_ENODATA;
    fabric.prov_name = "weft";
    named.fabric_attr = &fabric;
    return ask(version, node, service, flags, &named, info);
}

__attribute__((visibility("default"))) int fi_getinfo(uint32_t version, const char *node,
                                                      const char *service, uint64_t flags,
                                                      const struct fi_info *hints,
                                                      struct fi_info **info) {
    if (asks_in_vain(__builtin_return_address(0), hints)) {
        *info = NULL;
        return -FI_ENODATA;
    }
    /* RTLD_NEXT would miss a libfabric that only a plug-in has loaded. */
    void *library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    getinfo *ask = (getinfo *)dlsym(library ? library : RTLD_NEXT, "fi_getinfo");
    int error = !ask ? -FI_ENOSYS : ask_weft(ask, version, node, service, flags, hints, info);
    if (error == -FI_ENODATA)
        error = ask(version, node, service, flags, hints, info);
    if (library)
        dlclose(library);
    return error;
}
