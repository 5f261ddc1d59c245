/* The quota of processor time that this process's cgroups set, in either version of cgroups. */
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "topology/topology.h"

/* The first two numbers of a file. Those that it lacks are 0. */
static void read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char text[PATH_MAX + 32];
    numbers[0] = numbers[1] = 0;
    (void)snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return;
    char *at = fgets(text, sizeof text, file);
    for (int i = 0; at && i < 2; i++)
        numbers[i] = strtoll(at, &at, 10);
    (void)fclose(file);
}

static int quota_of(const char *folder, bool unified) {
    long long quota[2], period[2];
    read_numbers(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", quota);
    if (unified)
        period[0] = quota[1];
    else
        read_numbers(folder, "cpu.cfs_period_us", period);
    if (quota[0] <= 0 || period[0] <= 0)
        return INT_MAX;
    long long cores = (quota[0] - 1) / period[0] + 1;
    return cores < INT_MAX ? (int)cores : INT_MAX;
}

/* The tightest quota from the group up to the root, where a container sees its own. */
static int quota_along(const char *root, const char *group, bool unified) {
    char folder[PATH_MAX];
    int least = INT_MAX;
    (void)snprintf(folder, sizeof folder, "%s%s%s/", root, unified ? "" : "/cpu", group);
    for (char *end; (end = strrchr(folder, '/')) && (size_t)(end - folder) >= strlen(root);) {
        *end = '\0';
        int quota = quota_of(folder, unified);
        least = quota < least ? quota : least;
    }
    return least;
}

int topology_cgroup_quota(const char *self, const char *root) {
    FILE *file = fopen(self, "re");
    int least = INT_MAX;
    if (!file)
        return least;
    for (char line[1024]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *group = strstr(line, ":/");
        bool unified = strncmp(line, "0::", 3) == 0;
        if (!group || !(unified || strstr(line, ":cpu,") || strstr(line, "cpu:/")))
            continue;
        int quota = quota_along(root, group + 1, unified);
        least = quota < least ? quota : least;
    }
    (void)fclose(file);
    return least;
}
