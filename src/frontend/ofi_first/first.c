/* Preloaded by `weft exec`, this makes Weft the answer to a program that names no provider.
 * FI_PROVIDER would do that too, but it hides the other providers from the whole process.
 * It links no libfabric, which would take the place of the program's own. */
#include <dlfcn.h>

#include <rdma/fabric.h>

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
