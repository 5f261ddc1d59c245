/* Usage: plugin_host LIBRARY ARGUMENTS...
 * Links no MPI, and runs the main() of a library that does, as Python runs mpi4py. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    int (*run)(int, char **) = library ? dlsym(library, "main") : NULL;
    if (!run)
        fprintf(stderr, "%s\n", dlerror());
    return run ? run(argc - 1, argv + 1) : 1;
}
