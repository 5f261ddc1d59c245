#include "base/process.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The file begins "PID (NAME) STATE PARENT", and the name may hold parentheses. */
bool process_read(pid_t pid, struct process *process) {
    char path[32] = "/proc/self/stat";
    char line[128] = "";
    if (pid)
        (void)snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    (void)!fread(line, 1, sizeof line - 1, file);
    (void)fclose(file);
    const char *name = strchr(line, '(');
    const char *end = strrchr(line, ')');
    if (!name || !end || end < name || strlen(end) < sizeof ") S ")
        return false;
    process->pid = (pid_t)strtol(line, NULL, 10);
    process->state = end[strlen(") ")];
    process->parent = (pid_t)strtol(end + strlen(") S "), NULL, 10);
    (void)snprintf(process->name, sizeof process->name, "%.*s", (int)(end - name - 1), name + 1);
    return true;
}

char *process_environment(const struct process *process) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/environ", process->pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return NULL;
    char *text = NULL;
    for (size_t size = 0, room = 16384;; room *= 2) {
        char *larger = realloc(text, room + 2);
        if (!larger)
            free(text);
        if (!(text = larger))
            break;
        size += fread(text + size, 1, room - size, file);
        text[size] = text[size + 1] = '\0';
        if (size < room)
            break;
    }
    (void)fclose(file);
    return text;
}

uint32_t process_pid_namespace(void) {
    struct stat about;
    return stat("/proc/self/ns/pid", &about) == 0 ? (uint32_t)about.st_ino : 0;
}

uint64_t thread_id(uint32_t pid_namespace) {
    return (uint64_t)pid_namespace << 32 | (uint32_t)syscall(SYS_gettid);
}

enum thread_state thread_look(uint64_t id) {
    pid_t thread = (pid_t)(uint32_t)id;
    struct process process;
    if (thread <= 0 || !(id >> 32) || id >> 32 != process_pid_namespace())
        return THREAD_MAY_RUN;
    if (kill(thread, 0) != 0 && errno == ESRCH)
        return THREAD_GONE;
    /* /proc may have been mounted for another namespace. */
    if (!process_read(0, &process) || process.pid != getpid() || !process_read(thread, &process))
        return THREAD_MAY_RUN;
    if (process.state == 'Z' || process.state == 'X')
        return THREAD_GONE;
    return process.state == 'T' || process.state == 't' ? THREAD_STOPPED : THREAD_MAY_RUN;
}
