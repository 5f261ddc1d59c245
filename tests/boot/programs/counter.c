/* A rank for launchers to start. It joins, passes its rank round a ring, and prints what joining
 * took:
 *
 *     rank R requests N messages N bytes N descriptors N table INODE
 *
 * `descriptors` is the size of the kernel's table of them, which is 64 until more have been open at
 * once. A child starts with no larger a table than it needs, so the work is done in one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weft/weft.h>

static unsigned long counts[3];

static void on_log(void *unused, weft_log_level level, const char *line) {
    (void)unused;
    const char *words[] = {", with ", " requests and ", " messages of "};
    for (int at = 0; at < 3 && strstr(line, "joined as rank"); at++)
        counts[at] = strtoul(strstr(line, words[at]) + strlen(words[at]), NULL, 10);
    if (level == WEFT_LOG_WARN)
        (void)fprintf(stderr, "%s\n", line);
}

/* That field, counted from 0, of the first line that holds `part`; 0 if there is none. */
static unsigned long number_in(const char *path, const char *part, int field) {
    char line[512];
    unsigned long number = 0;
    FILE *file = fopen(path, "re");
    while (file && !number && fgets(line, sizeof line, file)) {
        char *rest = line;
        char *word = strstr(line, part) ? strtok_r(rest, " \t", &rest) : NULL;
        for (int at = 0; word && at < field; at++)
            word = strtok_r(rest, " \t", &rest);
        number = word ? strtoul(word, NULL, 10) : 0;
    }
    if (file)
        (void)fclose(file);
    return number;
}

static int join_and_count(void) {
    weft_team *world;
    weft_log_to(on_log, NULL);
    if (weft_join(NULL, &world) != WEFT_OK)
        return 1;
    unsigned long descriptors = number_in("/proc/self/status", "FDSize:", 1);
    int rank = weft_rank(world), size = weft_size(world), before = -1;
    if (weft_send(weft_team_peer(world, (rank + 1) % size), &rank, sizeof rank, 0, NULL) !=
            WEFT_OK ||
        weft_recv(weft_team_worker(world), NULL, &before, sizeof before, 0, NULL) != WEFT_OK ||
        (before + 1) % size != rank)
        return 1;
    printf("rank %d requests %lu messages %lu bytes %lu descriptors %lu table %lu\n", rank,
           counts[0], counts[1], counts[2], descriptors,
           number_in("/proc/self/maps", "weft-table", 4));
    weft_leave(world);
    return 0;
}

/* A launcher's own descriptors may have any numbers. */
static void keep_only_low_descriptors(void) {
    const char *pmi = getenv("PMI_FD");
    if (pmi && dup2((int)strtol(pmi, NULL, 10), 3) == 3)
        setenv("PMI_FD", "3", 1);
    closefrom(pmi ? 4 : 3);
}

int main(void) {
    keep_only_low_descriptors();
    setenv("WEFT_LOG", "info", 1);
    pid_t child = fork();
    int status = 1;
    if (child != 0)
        return child < 0 || waitpid(child, &status, 0) != child || status != 0;
    status = join_and_count();
    if (status)
        (void)fprintf(stderr, "%s\n", weft_last_error());
    return status;
}
