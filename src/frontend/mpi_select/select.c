/* Preloaded by `weft exec` into every process, this finds out at the first MPI call which MPI the
 * process has, and loads the build of frontend/mpi for it. It links no MPI and not libweft.
 *
 * It defines both MPI_NAME and PMPI_NAME. The first leads to a profiler if there is one. The second
 * is what profilers and Fortran bindings call, and leads to the front end. With an MPI that no
 * build serves, both lead where they would without this library. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

#include "frontend/mpi/functions.h"
#include "frontend/ucx_settings.h"

#define FUNCTION_NAME(name, arity) #name,
static const char *const names[FUNCTION_COUNT] = {EACH_FUNCTION(FUNCTION_NAME)};

static void *mpi;           /* the library's handle, if a build was loaded for it */
static void *_Atomic build; /* that build's handle */

/* ---- Finding definitions ---- */

struct objects {
    const char *own_path;
    bool after_us;
    size_t count;
    char **paths;
};

static Dl_info place_of(const void *address) {
    Dl_info place;
    return address && dladdr(address, &place) ? place : (Dl_info){.dli_fname = ""};
}

static int note_object(struct dl_phdr_info *object, size_t size, void *user) {
    struct objects *objects = user;
    (void)size;
    if (!objects->after_us) {
        objects->after_us = !strcmp(object->dlpi_name, objects->own_path);
        return 0;
    }
    char **paths = realloc(objects->paths, (objects->count + 1) * sizeof *paths);
    if (!paths)
        return 1;
    objects->paths = paths;
    paths[objects->count] = strdup(object->dlpi_name);
    objects->count += paths[objects->count] != NULL;
    return 0;
}

/* The first library after this one that defines `symbol` itself, or NULL. It stays loaded.
 * RTLD_NEXT would miss those that a plug-in has loaded, such as a module of Python. */
static void *definer_of(const char *symbol) {
    struct objects objects = {.own_path = place_of(names).dli_fname};
    void *found = NULL;
    dl_iterate_phdr(note_object, &objects);
    for (size_t i = 0; i < objects.count; i++) {
        void *library = found ? NULL : dlopen(objects.paths[i], RTLD_LAZY | RTLD_NOLOAD);
        if (library && !strcmp(place_of(dlsym(library, symbol)).dli_fname, objects.paths[i]))
            found = library;
        else if (library)
            dlclose(library);
        free(objects.paths[i]);
    }
    free(objects.paths);
    (void)dlerror();
    return found;
}

static void *prefixed(void *library, const char *prefix, enum function function) {
    char symbol[80];
    (void)snprintf(symbol, sizeof symbol, "%s%s", prefix, names[function]);
    return dlsym(library, symbol);
}

/* Reached only by a program that looked for a function, and found ours. */
static int undefined(void) {
    enum { SOME_ERROR = 15 }; /* MPI_ERR_OTHER in MPICH */
    if (!log_is_off())
        (void)fputs("weft (MPI): the program called a function that its MPI lacks\n", stderr);
    return SOME_ERROR;
}

/* ---- Choosing the build ---- */

static const char *build_for(void *library, Dl_info place) {
    /* MPI 5's standard ABI has other handles and constants. */
    if (strstr(basename(place.dli_fname), "_abi"))
        return NULL;
    if (place_of(dlsym(library, "ompi_mpi_init")).dli_fbase == place.dli_fbase)
        return "openmpi";
    return place_of(dlsym(library, "MPIR_Dup_fn")).dli_fbase == place.dli_fbase ? "mpich" : NULL;
}

static void load_build(void) {
    void *library = definer_of("PMPI_Init");
    if (!library)
        return;
    Dl_info place = place_of(dlsym(library, "PMPI_Init"));
    const char *family = build_for(library, place);
    const char *own = place_of(names).dli_fname;
    char path[PATH_MAX];
    /* The build links no MPI, whose file has many names, so the MPI's symbols must be global. */
    if (!family || !dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL))
        return;
    (void)snprintf(path, sizeof path, "%.*s-%s.so", (int)(strlen(own) - strlen(".so")), own,
                   family);
    void *loaded = dlopen(path, RTLD_NOW);
    if (!loaded)
        return;
    void *functions[FUNCTION_COUNT];
    for (enum function function = 0; function < FUNCTION_COUNT; function++) {
        void *found = prefixed(library, "PMPI_", function);
        functions[function] = found ? found : prefixed(library, "PMPIX_", function);
    }
    ((__typeof__(&weft_mpi_bind))dlsym(loaded, "weft_mpi_bind"))(functions);
    mpi = library;
    build = loaded;
}

static void *resolve(const char *symbol, enum function function) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_build);
    void *definer = definer_of(symbol);
    bool is_profiled = definer && definer != mpi && *symbol != 'P';
    void *target = build && !is_profiled ? prefixed(build, "weft_mpi_", function) : NULL;
    if (!target && definer)
        target = dlsym(definer, symbol);
    (void)dlerror();
    return target ? target : (void *)undefined;
}

/* ---- The entry points. In every ABI, each argument is an integer or a pointer. ---- */

#define LIST_0(type) NO_ARGUMENTS_##type
#define NO_ARGUMENTS_uintptr_t void
#define NO_ARGUMENTS_
#define LIST_1(type) type a
#define LIST_2(type) LIST_1(type), type b
#define LIST_3(type) LIST_2(type), type c
#define LIST_4(type) LIST_3(type), type d
#define LIST_5(type) LIST_4(type), type e
#define LIST_6(type) LIST_5(type), type f
#define LIST_7(type) LIST_6(type), type g
#define LIST_8(type) LIST_7(type), type h
#define LIST_9(type) LIST_8(type), type i
#define LIST_10(type) LIST_9(type), type j
#define LIST_11(type) LIST_10(type), type k

/* One jump through a pointer, which the first call sets. */
#define ENTRY(symbol, name, LIST)                                                                  \
    static int first_##symbol(LIST(uintptr_t));                                                    \
    static int (*target_##symbol)(LIST(uintptr_t)) = first_##symbol;                               \
    EXPORTED int symbol(LIST(uintptr_t)) {                                                         \
        return __atomic_load_n(&target_##symbol, __ATOMIC_ACQUIRE)(LIST());                        \
    }                                                                                              \
    static int first_##symbol(LIST(uintptr_t)) {                                                   \
        int (*target)(LIST(uintptr_t)) = resolve(#symbol, FUNCTION_##name);                        \
        __atomic_store_n(&target_##symbol, target, __ATOMIC_RELEASE);                              \
        return target(LIST());                                                                     \
    }

#define STANDARD(name, arity)                                                                      \
    ENTRY(MPI_##name, name, LIST_##arity) ENTRY(PMPI_##name, name, LIST_##arity)
#define EXTENSION(name, arity)                                                                     \
    ENTRY(MPIX_##name, name, LIST_##arity) ENTRY(PMPIX_##name, name, LIST_##arity)

EACH_FUNCTION(STANDARD)
EACH_EXTENSION(EXTENSION)

/* Inside MPI_Init, this is the front end's chance to tell the other ranks that it is there. */
EXPORTED int PMIx_Commit(void) {
    void *pmix = definer_of("PMIx_Commit");
    if (!pmix)
        return -1; /* PMIX_ERROR */
    if (build)
        ((__typeof__(&weft_mpi_before_commit))dlsym(build, "weft_mpi_before_commit"))(pmix);
    return ((int (*)(void))dlsym(pmix, "PMIx_Commit"))();
}
