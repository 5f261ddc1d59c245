/* Has Open MPI 4's mpirun pass the preload and Weft's settings to other hosts. It takes variables
 * from -x and a tuning file, or else from mca_base_env_list, and refuses to mix the two ways. Which
 * the user has taken is known only inside mpirun, so ours are added there, to the list in use. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/forwarded.h"

enum { OPAL_SUCCESS = 0, OPAL_ERROR = -1 };

#pragma GCC visibility push(default)
int mca_base_var_process_env_list(char *list, char ***variables);
int mca_base_var_process_env_list_from_file(char ***variables);
#pragma GCC visibility pop

static bool is_forwarded(const char *entry) {
    size_t length = strcspn(entry, "=");
    for (const char *pattern = FORWARDED_VARIABLES; *pattern; pattern += *pattern == ',') {
        size_t stem = strcspn(pattern, "*,");
        if (!strncmp(entry, pattern, stem) && (pattern[stem] == '*' || stem == length))
            return entry[length] == '=';
        pattern += strcspn(pattern, ",");
    }
    return false;
}

/* To a list of "NAME=value" that ends with NULL, all from malloc(). The user's follow, and win. */
static int add_ours(char ***variables) {
    size_t count = 0;
    while (*variables && (*variables)[count])
        count++;
    for (char **entry = environ; *entry; entry++) {
        if (!is_forwarded(*entry))
            continue;
        char **longer = reallocarray(*variables, count + 2, sizeof *longer);
        if (!longer)
            return OPAL_ERROR;
        *variables = longer;
        if (!(longer[count] = strdup(*entry)))
            return OPAL_ERROR;
        longer[++count] = NULL;
    }
    return OPAL_SUCCESS;
}

int mca_base_var_process_env_list(char *list, char ***variables) {
    int (*next)(char *, char ***) = dlsym(RTLD_NEXT, __func__);
    return next && add_ours(variables) == OPAL_SUCCESS ? next(list, variables) : OPAL_ERROR;
}

/* mpirun has put mca_base_env_list in its environment by now, wherever that came from. */
int mca_base_var_process_env_list_from_file(char ***variables) {
    int (*next)(char ***) = dlsym(RTLD_NEXT, __func__);
    if (!next || (!getenv("OMPI_MCA_mca_base_env_list") && add_ours(variables) != OPAL_SUCCESS))
        return OPAL_ERROR;
    return next(variables);
}
