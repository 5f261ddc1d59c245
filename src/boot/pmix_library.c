/* Finds libpmix. A launcher outside the system's folders, as conda's is, tells nobody where its
 * library lies, and the system may have none. So the launcher's own copy goes first. */
#include "boot/pmix_library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

#define SONAME "libpmix.so.2"

enum { ANCESTORS_MAX = 16 };

/* The first line of a file of that process that holds `part`. Other users' processes are not read:
 * they must not choose the code that we run. */
static bool process_line(long pid, const char *name, const char *part, char line[PATH_MAX]) {
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%ld/%s", pid, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    struct stat about;
    bool ours = fstat(fileno(file), &about) == 0 && about.st_uid == geteuid();
    bool found = false;
    while (ours && !found && fgets(line, PATH_MAX, file))
        found = strstr(line, part);
    (void)fclose(file);
    return found;
}

static void *open_launchers_copy(void) {
    char line[PATH_MAX];
    long pid = getppid();
    for (int i = 0; i < ANCESTORS_MAX; i++) {
        if (process_line(pid, "maps", "/" SONAME, line)) {
            line[strcspn(line, "\n")] = '\0';
            return dlopen(strchr(line, '/'), RTLD_NOW | RTLD_LOCAL);
        }
        if (!process_line(pid, "status", "PPid:", line))
            break;
        pid = strtol(line + strlen("PPid:"), NULL, 10);
    }
    return NULL;
}

weft_status pmix_library_load(struct pmix_library *library) {
    /* If an MPI library in this process has one, both must share it. */
    void *handle = dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD);
    if (!handle)
        handle = open_launchers_copy();
    if (!handle)
        handle = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "a PMIx launcher started this process, but its library does not load "
                         "(%s); install PMIx, or add its folder to LD_LIBRARY_PATH",
                         dlerror());
    const struct {
        const char *name;
        void *field;
    } symbols[] = {
        {"PMIx_Init", &library->init},         {"PMIx_Finalize", &library->finalize},
        {"PMIx_Put", &library->put},           {"PMIx_Commit", &library->commit},
        {"PMIx_Fence_nb", &library->fence_nb}, {"PMIx_Get", &library->get},
        {"PMIx_Get_nb", &library->get_nb},     {"PMIx_Error_string", &library->error_string},
    };
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        void *symbol = dlsym(handle, symbols[i].name);
        if (!symbol)
            return error_set(WEFT_ERR_UNSUPPORTED, SONAME " lacks %s; install PMIx 4 or later",
                             symbols[i].name);
        memcpy(symbols[i].field, &symbol, sizeof symbol);
    }
    return WEFT_OK;
}
